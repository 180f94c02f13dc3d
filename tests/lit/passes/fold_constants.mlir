// RUN: tenjit opt %s --passes fold-constants | FileCheck %s

// CHECK-LABEL: @chain(
// CHECK-NEXT: dense<[3, 5, 7, 9]>
// CHECK-NEXT: tj.add
// CHECK-NEXT: return
func.func @chain(%arg0: tensor<4xi32>) -> tensor<4xi32> {
  %0 = "tj.constant"() {value = dense<[1, 2, 3, 4]> : tensor<4xi32>} : () -> tensor<4xi32>
  %1 = "tj.constant"() {value = dense<2> : tensor<i32>} : () -> tensor<i32>
  %2 = "tj.mul"(%0, %1) : (tensor<4xi32>, tensor<i32>) -> tensor<4xi32>
  %3 = "tj.constant"() {value = dense<1> : tensor<i32>} : () -> tensor<i32>
  %4 = "tj.add"(%2, %3) : (tensor<4xi32>, tensor<i32>) -> tensor<4xi32>
  %5 = "tj.add"(%arg0, %4) : (tensor<4xi32>, tensor<4xi32>) -> tensor<4xi32>
  return %5 : tensor<4xi32>
}

// -----

// CHECK-LABEL: @view(
// CHECK-NEXT: dense<{{.}}[1, 3], [2, 4]]>
// CHECK-NEXT: return
func.func @view(%arg0: tensor<4xi32>) -> tensor<2x2xi32> {
  %0 = "tj.constant"() {value = dense<[[1, 2], [3, 4]]> : tensor<2x2xi32>} : () -> tensor<2x2xi32>
  %1 = "tj.view"(%0) {index = ["i1", "i0"]} : (tensor<2x2xi32>) -> tensor<2x2xi32>
  return %1 : tensor<2x2xi32>
}

// -----

// CHECK-LABEL: @integers_wrap(
// CHECK-NEXT: dense<-128>
// CHECK-NEXT: return
func.func @integers_wrap(%arg0: tensor<4xi32>) -> tensor<i8> {
  %0 = "tj.constant"() {value = dense<127> : tensor<i8>} : () -> tensor<i8>
  %1 = "tj.constant"() {value = dense<1> : tensor<i8>} : () -> tensor<i8>
  %2 = "tj.add"(%0, %1) : (tensor<i8>, tensor<i8>) -> tensor<i8>
  return %2 : tensor<i8>
}

// -----

// CHECK-LABEL: @division_by_zero(
// CHECK-NEXT: dense<0>
// CHECK-NEXT: return
func.func @division_by_zero(%arg0: tensor<4xi32>) -> tensor<i32> {
  %0 = "tj.constant"() {value = dense<7> : tensor<i32>} : () -> tensor<i32>
  %1 = "tj.constant"() {value = dense<0> : tensor<i32>} : () -> tensor<i32>
  %2 = "tj.div"(%0, %1) : (tensor<i32>, tensor<i32>) -> tensor<i32>
  return %2 : tensor<i32>
}

// -----

// CHECK-LABEL: @broadcast_stays(
// CHECK-NEXT: dense<[1, 2, 3, 4]>
// CHECK-NEXT: tj.view
func.func @broadcast_stays(%arg0: tensor<4xi32>) -> tensor<2x4xi32> {
  %0 = "tj.constant"() {value = dense<[1, 2, 3, 4]> : tensor<4xi32>} : () -> tensor<4xi32>
  %1 = "tj.view"(%0) {index = ["i1"]} : (tensor<4xi32>) -> tensor<2x4xi32>
  return %1 : tensor<2x4xi32>
}

// -----

// CHECK-LABEL: @through_symbolic_broadcast(
// CHECK-NEXT: dense<{{.}}[3, 6]]>
// CHECK-NEXT: tj.view
// CHECK-NEXT: return
func.func @through_symbolic_broadcast(%arg0: tensor<?x2xi32, #tj.dims<["n", "2"]>>) -> (tensor<?x2xi32, #tj.dims<["n", "2"]>>) {
  %0 = "tj.constant"() {value = dense<[1, 2]> : tensor<2xi32>} : () -> tensor<2xi32>
  %1 = "tj.constant"() {value = dense<3> : tensor<i32>} : () -> tensor<i32>
  %2 = "tj.view"(%0) {index = ["i1"]} : (tensor<2xi32>) -> tensor<?x2xi32, #tj.dims<["n", "2"]>>
  %3 = "tj.mul"(%2, %1) : (tensor<?x2xi32, #tj.dims<["n", "2"]>>, tensor<i32>) -> tensor<?x2xi32, #tj.dims<["n", "2"]>>
  return %3 : tensor<?x2xi32, #tj.dims<["n", "2"]>>
}

// -----

// CHECK-LABEL: @uniform(
// CHECK-NEXT: dense<5> : tensor<i32>
// CHECK-NEXT: tj.view
func.func @uniform(%arg0: tensor<4xi32>) -> tensor<4xi32> {
  %0 = "tj.constant"() {value = dense<5> : tensor<4xi32>} : () -> tensor<4xi32>
  return %0 : tensor<4xi32>
}

// -----

// CHECK-LABEL: @two_zeros_are_not_uniform(
// CHECK-NEXT: dense<[0.0
// CHECK-NEXT: return
func.func @two_zeros_are_not_uniform(%arg0: tensor<4xf32>) -> tensor<2xf32> {
  %0 = "tj.constant"() {value = dense<[0.0, -0.0]> : tensor<2xf32>} : () -> tensor<2xf32>
  return %0 : tensor<2xf32>
}

// -----

// CHECK-LABEL: @large_result(
// CHECK: tj.less_equal
func.func @large_result(%arg0: tensor<4xf32>) -> tensor<100x100xi1> {
  %0 = "tj.iota"() : () -> tensor<100xi64>
  %1 = "tj.view"(%0) {index = ["i0"]} : (tensor<100xi64>) -> tensor<100x100xi64>
  %2 = "tj.view"(%0) {index = ["i1"]} : (tensor<100xi64>) -> tensor<100x100xi64>
  %3 = "tj.less_equal"(%1, %2) : (tensor<100x100xi64>, tensor<100x100xi64>) -> tensor<100x100xi1>
  return %3 : tensor<100x100xi1>
}

// -----

// CHECK-LABEL: @searched_iota(
// CHECK-NEXT: tj.iota
func.func @searched_iota(%arg0: tensor<4x9xi1>, %arg1: tensor<i64>) -> tensor<4xi64> {
  %0 = "tj.iota"() : () -> tensor<9xi64>
  %1 = "tj.view"(%0) {index = ["i1"]} : (tensor<9xi64>) -> tensor<4x9xi64>
  %2 = "tj.select"(%arg0, %1, %arg1) : (tensor<4x9xi1>, tensor<4x9xi64>, tensor<i64>) -> tensor<4x9xi64>
  %3 = "tj.reduce"(%2) {axes = array<i64: 1>, kind = "min"} : (tensor<4x9xi64>) -> tensor<4xi64>
  return %3 : tensor<4xi64>
}

// -----

// CHECK-LABEL: @large_iota(
// CHECK-NEXT: tj.iota
func.func @large_iota(%arg0: tensor<4xf32>) -> tensor<100000xi64> {
  %0 = "tj.iota"() : () -> tensor<100000xi64>
  return %0 : tensor<100000xi64>
}

// -----

// CHECK-LABEL: @gather(
// CHECK-NEXT: dense<[30, 10]>
// CHECK-NEXT: return
func.func @gather(%arg0: tensor<4xi32>) -> tensor<2xi32> {
  %0 = "tj.constant"() {value = dense<[10, 20, 30]> : tensor<3xi32>} : () -> tensor<3xi32>
  %1 = "tj.constant"() {value = dense<[-1, 0]> : tensor<2xi64>} : () -> tensor<2xi64>
  %2 = "tj.check_index"(%1) {extent = "3"} : (tensor<2xi64>) -> tensor<2xi64>
  %3 = "tj.gather"(%0, %2) {axis = 0 : i64} : (tensor<3xi32>, tensor<2xi64>) -> tensor<2xi32>
  return %3 : tensor<2xi32>
}

// -----

// CHECK-LABEL: @bad_index_is_left_to_the_call(
// CHECK: tj.check_index
// CHECK-NEXT: tj.gather
func.func @bad_index_is_left_to_the_call(%arg0: tensor<4xi32>) -> tensor<2xi32> {
  %0 = "tj.constant"() {value = dense<[10, 20, 30]> : tensor<3xi32>} : () -> tensor<3xi32>
  %1 = "tj.constant"() {value = dense<[3, 0]> : tensor<2xi64>} : () -> tensor<2xi64>
  %2 = "tj.check_index"(%1) {extent = "3"} : (tensor<2xi64>) -> tensor<2xi64>
  %3 = "tj.gather"(%0, %2) {axis = 0 : i64} : (tensor<3xi32>, tensor<2xi64>) -> tensor<2xi32>
  return %3 : tensor<2xi32>
}

// -----

// CHECK-LABEL: @symbolic_extent(
// CHECK: tj.check_index
func.func @symbolic_extent(%arg0: tensor<?xf32, #tj.dims<["n"]>>) -> tensor<2xi64> {
  %0 = "tj.constant"() {value = dense<[-1, 0]> : tensor<2xi64>} : () -> tensor<2xi64>
  "tj.require"() {message = "cannot index an axis of size 0", zero = "max(0, -n + 1)"} : () -> ()
  %1 = "tj.check_index"(%0) {extent = "n"} : (tensor<2xi64>) -> tensor<2xi64>
  return %1 : tensor<2xi64>
}
