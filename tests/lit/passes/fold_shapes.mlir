// RUN: tenjit opt %s --passes fold-shapes | FileCheck %s

// CHECK-LABEL: @arithmetic(
// CHECK-NEXT: "tj.sizes"() {values = ["m*2 + 1", "n*2 + 1"]}
// CHECK-NEXT: return
func.func @arithmetic(%arg0: tensor<?x?xf32, #tj.dims<["m", "n"]>>) -> tensor<2xi64> {
  %0 = "tj.sizes"() {values = ["m", "n"]} : () -> tensor<2xi64>
  %1 = "tj.constant"() {value = dense<2> : tensor<i64>} : () -> tensor<i64>
  %2 = "tj.mul"(%0, %1) : (tensor<2xi64>, tensor<i64>) -> tensor<2xi64>
  %3 = "tj.constant"() {value = dense<1> : tensor<i64>} : () -> tensor<i64>
  %4 = "tj.add"(%2, %3) : (tensor<2xi64>, tensor<i64>) -> tensor<2xi64>
  return %4 : tensor<2xi64>
}

// -----

// CHECK-LABEL: @product(
// CHECK-NEXT: values = ["m*n"]
// CHECK-NEXT: tj.view
// CHECK-NEXT: return
func.func @product(%arg0: tensor<?x?xf32, #tj.dims<["m", "n"]>>) -> tensor<i64> {
  %0 = "tj.sizes"() {values = ["m", "n"]} : () -> tensor<2xi64>
  %1 = "tj.reduce"(%0) {axes = array<i64: 0>, kind = "prod"} : (tensor<2xi64>) -> tensor<i64>
  return %1 : tensor<i64>
}

// -----

// CHECK-LABEL: @known_comparison(
// CHECK-NEXT: tj.constant
// CHECK-SAME: dense<1>
// CHECK-NEXT: return
func.func @known_comparison(%arg0: tensor<?xf32, #tj.dims<["n"]>>) -> tensor<1xi1> {
  %0 = "tj.sizes"() {values = ["n"]} : () -> tensor<1xi64>
  %1 = "tj.constant"() {value = dense<0> : tensor<i64>} : () -> tensor<i64>
  %2 = "tj.less_equal"(%1, %0) : (tensor<i64>, tensor<1xi64>) -> tensor<1xi1>
  return %2 : tensor<1xi1>
}

// -----

// CHECK-LABEL: @sizes_with_data(
// CHECK: tj.add
func.func @sizes_with_data(%arg0: tensor<?xi64, #tj.dims<["n"]>>) -> (tensor<?xi64, #tj.dims<["n"]>>) {
  %0 = "tj.sizes"() {values = ["n"]} : () -> tensor<1xi64>
  %1 = "tj.view"(%0) {index = ["0"]} : (tensor<1xi64>) -> tensor<?xi64, #tj.dims<["n"]>>
  %2 = "tj.add"(%1, %arg0) : (tensor<?xi64, #tj.dims<["n"]>>, tensor<?xi64, #tj.dims<["n"]>>) -> tensor<?xi64, #tj.dims<["n"]>>
  return %2 : tensor<?xi64, #tj.dims<["n"]>>
}

// -----

// CHECK-LABEL: @progression(
// CHECK-NEXT: "tj.view"(%arg0) {index = ["-i0*2 + 5"]}
// CHECK-NEXT: return
func.func @progression(%arg0: tensor<6xf32>) -> tensor<3xf32> {
  %0 = "tj.constant"() {value = dense<[5, 3, 1]> : tensor<3xi64>} : () -> tensor<3xi64>
  %1 = "tj.gather"(%arg0, %0) {axis = 0 : i64} : (tensor<6xf32>, tensor<3xi64>) -> tensor<3xf32>
  return %1 : tensor<3xf32>
}

// -----

// CHECK-LABEL: @uneven_steps(
// CHECK: tj.gather
func.func @uneven_steps(%arg0: tensor<6xf32>) -> tensor<3xf32> {
  %0 = "tj.constant"() {value = dense<[0, 1, 3]> : tensor<3xi64>} : () -> tensor<3xi64>
  %1 = "tj.gather"(%arg0, %0) {axis = 0 : i64} : (tensor<6xf32>, tensor<3xi64>) -> tensor<3xf32>
  return %1 : tensor<3xf32>
}

// -----

// CHECK-LABEL: @own_positions(
// CHECK-NOT: tj.gather
// CHECK: return %arg0
func.func @own_positions(%arg0: tensor<?xf32, #tj.dims<["n"]>>) -> (tensor<?xf32, #tj.dims<["n"]>>) {
  %0 = "tj.iota"() : () -> tensor<?xi64, #tj.dims<["n"]>>
  %1 = "tj.check_index"(%0) {extent = "n"} : (tensor<?xi64, #tj.dims<["n"]>>) -> tensor<?xi64, #tj.dims<["n"]>>
  %2 = "tj.gather"(%arg0, %1) {axis = 0 : i64} : (tensor<?xf32, #tj.dims<["n"]>>, tensor<?xi64, #tj.dims<["n"]>>) -> tensor<?xf32, #tj.dims<["n"]>>
  return %2 : tensor<?xf32, #tj.dims<["n"]>>
}

// -----

// CHECK-LABEL: @range_is_required(
// CHECK-NEXT: tj.require
// CHECK-SAME: max(n - 8, 0)
// CHECK-NEXT: "tj.view"(%arg1)
// CHECK-NEXT: return
func.func @range_is_required(%arg0: tensor<?xf32, #tj.dims<["n"]>>, %arg1: tensor<8xf32>) -> (tensor<?xf32, #tj.dims<["n"]>>) {
  %0 = "tj.iota"() : () -> tensor<?xi64, #tj.dims<["n"]>>
  %1 = "tj.check_index"(%0) {extent = "8"} : (tensor<?xi64, #tj.dims<["n"]>>) -> tensor<?xi64, #tj.dims<["n"]>>
  %2 = "tj.gather"(%arg1, %1) {axis = 0 : i64} : (tensor<8xf32>, tensor<?xi64, #tj.dims<["n"]>>) -> tensor<?xf32, #tj.dims<["n"]>>
  return %2 : tensor<?xf32, #tj.dims<["n"]>>
}

// -----

// CHECK-LABEL: @always_out_of_range(
// CHECK: tj.check_index
// CHECK-NEXT: tj.gather
func.func @always_out_of_range(%arg0: tensor<4xf32>) -> tensor<5xf32> {
  %0 = "tj.iota"() : () -> tensor<5xi64>
  %1 = "tj.check_index"(%0) {extent = "4"} : (tensor<5xi64>) -> tensor<5xi64>
  %2 = "tj.gather"(%arg0, %1) {axis = 0 : i64} : (tensor<4xf32>, tensor<5xi64>) -> tensor<5xf32>
  return %2 : tensor<5xf32>
}

// -----

// CHECK-LABEL: @may_be_negative(
// CHECK: tj.check_index
// CHECK-NEXT: tj.gather
func.func @may_be_negative(%arg0: tensor<?xf32, #tj.dims<["n"]>>) -> (tensor<?xf32, #tj.dims<["n"]>>) {
  %0 = "tj.iota"() : () -> tensor<?xi64, #tj.dims<["n"]>>
  %1 = "tj.constant"() {value = dense<1> : tensor<i64>} : () -> tensor<i64>
  %2 = "tj.sub"(%0, %1) : (tensor<?xi64, #tj.dims<["n"]>>, tensor<i64>) -> tensor<?xi64, #tj.dims<["n"]>>
  %3 = "tj.check_index"(%2) {extent = "n"} : (tensor<?xi64, #tj.dims<["n"]>>) -> tensor<?xi64, #tj.dims<["n"]>>
  %4 = "tj.gather"(%arg0, %3) {axis = 0 : i64} : (tensor<?xf32, #tj.dims<["n"]>>, tensor<?xi64, #tj.dims<["n"]>>) -> tensor<?xf32, #tj.dims<["n"]>>
  return %4 : tensor<?xf32, #tj.dims<["n"]>>
}

// -----

// CHECK-LABEL: @indices_are_data(
// CHECK-NEXT: tj.check_index
// CHECK-NEXT: tj.gather
func.func @indices_are_data(%arg0: tensor<4xf32>, %arg1: tensor<2xi64>) -> tensor<2xf32> {
  %0 = "tj.check_index"(%arg1) {extent = "4"} : (tensor<2xi64>) -> tensor<2xi64>
  %1 = "tj.gather"(%arg0, %0) {axis = 0 : i64} : (tensor<4xf32>, tensor<2xi64>) -> tensor<2xf32>
  return %1 : tensor<2xf32>
}

// -----

// The sum wraps, so it is negative.
// CHECK-LABEL: @may_wrap(
// CHECK: tj.add
// CHECK: tj.less
func.func @may_wrap(%arg0: tensor<?xf32, #tj.dims<["n"]>>) -> tensor<1xi1> {
  %0 = "tj.sizes"() {values = ["n"]} : () -> tensor<1xi64>
  %1 = "tj.constant"() {value = dense<9223372036854775807> : tensor<i64>} : () -> tensor<i64>
  %2 = "tj.add"(%0, %1) : (tensor<1xi64>, tensor<i64>) -> tensor<1xi64>
  %3 = "tj.less"(%2, %0) : (tensor<1xi64>, tensor<1xi64>) -> tensor<1xi1>
  return %3 : tensor<1xi1>
}

// -----

// CHECK-LABEL: @long_table(
// CHECK: tj.mul
func.func @long_table(%arg0: tensor<?xf32, #tj.dims<["n"]>>) -> tensor<65xi64> {
  %0 = "tj.sizes"() {values = ["n"]} : () -> tensor<1xi64>
  %1 = "tj.view"(%0) {index = ["0"]} : (tensor<1xi64>) -> tensor<i64>
  %2 = "tj.iota"() : () -> tensor<65xi64>
  %3 = "tj.mul"(%2, %1) : (tensor<65xi64>, tensor<i64>) -> tensor<65xi64>
  return %3 : tensor<65xi64>
}
