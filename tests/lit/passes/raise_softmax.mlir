// RUN: tenjit opt %s --passes raise-softmax | FileCheck %s

// CHECK-LABEL: @rows(
// CHECK-NEXT: "tj.softmax"(%arg0) {axes = array<i64: 1>}
// CHECK-NEXT: return
func.func @rows(%arg0: tensor<2x4xf32>) -> tensor<2x4xf32> {
  %0 = "tj.reduce"(%arg0) {axes = array<i64: 1>, kind = "max"} : (tensor<2x4xf32>) -> tensor<2xf32>
  %1 = "tj.view"(%0) {index = ["i0"]} : (tensor<2xf32>) -> tensor<2x4xf32>
  %2 = "tj.sub"(%arg0, %1) : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  %3 = "tj.exp"(%2) : (tensor<2x4xf32>) -> tensor<2x4xf32>
  %4 = "tj.reduce"(%3) {axes = array<i64: 1>, kind = "sum"} : (tensor<2x4xf32>) -> tensor<2xf32>
  %5 = "tj.view"(%4) {index = ["i0"]} : (tensor<2xf32>) -> tensor<2x4xf32>
  %6 = "tj.div"(%3, %5) : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  return %6 : tensor<2x4xf32>
}

// -----

// CHECK-LABEL: @columns(
// CHECK-NEXT: "tj.softmax"(%arg0) {axes = array<i64: 0>}
// CHECK-NEXT: return
func.func @columns(%arg0: tensor<2x4xf32>) -> tensor<2x4xf32> {
  %0 = "tj.reduce"(%arg0) {axes = array<i64: 0>, kind = "max"} : (tensor<2x4xf32>) -> tensor<4xf32>
  %1 = "tj.view"(%0) {index = ["i1"]} : (tensor<4xf32>) -> tensor<2x4xf32>
  %2 = "tj.sub"(%arg0, %1) : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  %3 = "tj.exp"(%2) : (tensor<2x4xf32>) -> tensor<2x4xf32>
  %4 = "tj.reduce"(%3) {axes = array<i64: 0>, kind = "sum"} : (tensor<2x4xf32>) -> tensor<4xf32>
  %5 = "tj.view"(%4) {index = ["i1"]} : (tensor<4xf32>) -> tensor<2x4xf32>
  %6 = "tj.div"(%3, %5) : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  return %6 : tensor<2x4xf32>
}

// -----

// CHECK-LABEL: @by_reciprocal(
// CHECK-NEXT: tj.softmax
// CHECK-NEXT: return
func.func @by_reciprocal(%arg0: tensor<?xf32, #tj.dims<["n"]>>) -> (tensor<?xf32, #tj.dims<["n"]>>) {
  %0 = "tj.reduce"(%arg0) {axes = array<i64: 0>, kind = "max"} : (tensor<?xf32, #tj.dims<["n"]>>) -> tensor<f32>
  %1 = "tj.view"(%0) {index = []} : (tensor<f32>) -> tensor<?xf32, #tj.dims<["n"]>>
  %2 = "tj.sub"(%arg0, %1) : (tensor<?xf32, #tj.dims<["n"]>>, tensor<?xf32, #tj.dims<["n"]>>) -> tensor<?xf32, #tj.dims<["n"]>>
  %3 = "tj.exp"(%2) : (tensor<?xf32, #tj.dims<["n"]>>) -> tensor<?xf32, #tj.dims<["n"]>>
  %4 = "tj.reduce"(%3) {axes = array<i64: 0>, kind = "sum"} : (tensor<?xf32, #tj.dims<["n"]>>) -> tensor<f32>
  %5 = "tj.constant"() {value = dense<1.0> : tensor<f32>} : () -> tensor<f32>
  %6 = "tj.view"(%4) {index = []} : (tensor<f32>) -> tensor<1xf32>
  %7 = "tj.div"(%5, %6) : (tensor<f32>, tensor<1xf32>) -> tensor<1xf32>
  %8 = "tj.view"(%7) {index = ["0"]} : (tensor<1xf32>) -> tensor<?xf32, #tj.dims<["n"]>>
  %9 = "tj.mul"(%3, %8) : (tensor<?xf32, #tj.dims<["n"]>>, tensor<?xf32, #tj.dims<["n"]>>) -> tensor<?xf32, #tj.dims<["n"]>>
  return %9 : tensor<?xf32, #tj.dims<["n"]>>
}

// -----

// CHECK-LABEL: @no_maximum(
// CHECK-NOT: tj.softmax
func.func @no_maximum(%arg0: tensor<2x4xf32>) -> tensor<2x4xf32> {
  %0 = "tj.exp"(%arg0) : (tensor<2x4xf32>) -> tensor<2x4xf32>
  %1 = "tj.reduce"(%0) {axes = array<i64: 1>, kind = "sum"} : (tensor<2x4xf32>) -> tensor<2xf32>
  %2 = "tj.view"(%1) {index = ["i0"]} : (tensor<2xf32>) -> tensor<2x4xf32>
  %3 = "tj.div"(%0, %2) : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  return %3 : tensor<2x4xf32>
}

// -----

// CHECK-LABEL: @minimum(
// CHECK-NOT: tj.softmax
func.func @minimum(%arg0: tensor<2x4xf32>) -> tensor<2x4xf32> {
  %0 = "tj.reduce"(%arg0) {axes = array<i64: 1>, kind = "min"} : (tensor<2x4xf32>) -> tensor<2xf32>
  %1 = "tj.view"(%0) {index = ["i0"]} : (tensor<2xf32>) -> tensor<2x4xf32>
  %2 = "tj.sub"(%arg0, %1) : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  %3 = "tj.exp"(%2) : (tensor<2x4xf32>) -> tensor<2x4xf32>
  %4 = "tj.reduce"(%3) {axes = array<i64: 1>, kind = "sum"} : (tensor<2x4xf32>) -> tensor<2xf32>
  %5 = "tj.view"(%4) {index = ["i0"]} : (tensor<2xf32>) -> tensor<2x4xf32>
  %6 = "tj.div"(%3, %5) : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  return %6 : tensor<2x4xf32>
}

// -----

// CHECK-LABEL: @axes_differ(
// CHECK-NOT: tj.softmax
func.func @axes_differ(%arg0: tensor<2x2xf32>) -> tensor<2x2xf32> {
  %0 = "tj.reduce"(%arg0) {axes = array<i64: 0>, kind = "max"} : (tensor<2x2xf32>) -> tensor<2xf32>
  %1 = "tj.view"(%0) {index = ["i1"]} : (tensor<2xf32>) -> tensor<2x2xf32>
  %2 = "tj.sub"(%arg0, %1) : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  %3 = "tj.exp"(%2) : (tensor<2x2xf32>) -> tensor<2x2xf32>
  %4 = "tj.reduce"(%3) {axes = array<i64: 1>, kind = "sum"} : (tensor<2x2xf32>) -> tensor<2xf32>
  %5 = "tj.view"(%4) {index = ["i0"]} : (tensor<2xf32>) -> tensor<2x2xf32>
  %6 = "tj.div"(%3, %5) : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  return %6 : tensor<2x2xf32>
}

// -----

// CHECK-LABEL: @maximum_of_another(
// CHECK-NOT: tj.softmax
func.func @maximum_of_another(%arg0: tensor<2x4xf32>, %arg1: tensor<2x4xf32>) -> tensor<2x4xf32> {
  %0 = "tj.reduce"(%arg1) {axes = array<i64: 1>, kind = "max"} : (tensor<2x4xf32>) -> tensor<2xf32>
  %1 = "tj.view"(%0) {index = ["i0"]} : (tensor<2xf32>) -> tensor<2x4xf32>
  %2 = "tj.sub"(%arg0, %1) : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  %3 = "tj.exp"(%2) : (tensor<2x4xf32>) -> tensor<2x4xf32>
  %4 = "tj.reduce"(%3) {axes = array<i64: 1>, kind = "sum"} : (tensor<2x4xf32>) -> tensor<2xf32>
  %5 = "tj.view"(%4) {index = ["i0"]} : (tensor<2xf32>) -> tensor<2x4xf32>
  %6 = "tj.div"(%3, %5) : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  return %6 : tensor<2x4xf32>
}

// -----

// CHECK-LABEL: @second_user(
// CHECK-NOT: tj.softmax
func.func @second_user(%arg0: tensor<2x4xf32>) -> (tensor<2x4xf32>, tensor<2x4xf32>) {
  %0 = "tj.reduce"(%arg0) {axes = array<i64: 1>, kind = "max"} : (tensor<2x4xf32>) -> tensor<2xf32>
  %1 = "tj.view"(%0) {index = ["i0"]} : (tensor<2xf32>) -> tensor<2x4xf32>
  %2 = "tj.sub"(%arg0, %1) : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  %3 = "tj.exp"(%2) : (tensor<2x4xf32>) -> tensor<2x4xf32>
  %4 = "tj.reduce"(%3) {axes = array<i64: 1>, kind = "sum"} : (tensor<2x4xf32>) -> tensor<2xf32>
  %5 = "tj.view"(%4) {index = ["i0"]} : (tensor<2xf32>) -> tensor<2x4xf32>
  %6 = "tj.div"(%3, %5) : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  return %3, %6 : tensor<2x4xf32>, tensor<2x4xf32>
}

// -----

// CHECK-LABEL: @logarithm(
// CHECK-NEXT: "tj.log_softmax"(%arg0) {axes = array<i64: 1>}
// CHECK-NEXT: return
func.func @logarithm(%arg0: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %0 = "tj.reduce"(%arg0) {axes = array<i64: 1>, kind = "max"} : (tensor<4x4xf32>) -> tensor<4xf32>
  %1 = "tj.view"(%0) {index = ["i0"]} : (tensor<4xf32>) -> tensor<4x4xf32>
  %2 = "tj.sub"(%arg0, %1) : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %3 = "tj.exp"(%2) : (tensor<4x4xf32>) -> tensor<4x4xf32>
  %4 = "tj.reduce"(%3) {axes = array<i64: 1>, kind = "sum"} : (tensor<4x4xf32>) -> tensor<4xf32>
  %5 = "tj.log"(%4) : (tensor<4xf32>) -> tensor<4xf32>
  %6 = "tj.view"(%5) {index = ["i0"]} : (tensor<4xf32>) -> tensor<4x4xf32>
  %7 = "tj.sub"(%2, %6) : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  return %7 : tensor<4x4xf32>
}

// -----

// CHECK-LABEL: @logarithm_of_another_axis(
// CHECK-NOT: tj.log_softmax
// CHECK: return
func.func @logarithm_of_another_axis(%arg0: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %0 = "tj.reduce"(%arg0) {axes = array<i64: 1>, kind = "max"} : (tensor<4x4xf32>) -> tensor<4xf32>
  %1 = "tj.view"(%0) {index = ["i0"]} : (tensor<4xf32>) -> tensor<4x4xf32>
  %2 = "tj.sub"(%arg0, %1) : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %3 = "tj.exp"(%2) : (tensor<4x4xf32>) -> tensor<4x4xf32>
  %4 = "tj.reduce"(%3) {axes = array<i64: 0>, kind = "sum"} : (tensor<4x4xf32>) -> tensor<4xf32>
  %5 = "tj.log"(%4) : (tensor<4xf32>) -> tensor<4xf32>
  %6 = "tj.view"(%5) {index = ["i1"]} : (tensor<4xf32>) -> tensor<4x4xf32>
  %7 = "tj.sub"(%2, %6) : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  return %7 : tensor<4x4xf32>
}
