// RUN: tenjit opt %s --passes compose-views | FileCheck %s

// CHECK-LABEL: @transposes_cancel(
// CHECK-NEXT: return %arg0
func.func @transposes_cancel(%arg0: tensor<2x4xf32>) -> tensor<2x4xf32> {
  %0 = "tj.view"(%arg0) {index = ["i1", "i0"]} : (tensor<2x4xf32>) -> tensor<4x2xf32>
  %1 = "tj.view"(%0) {index = ["i1", "i0"]} : (tensor<4x2xf32>) -> tensor<2x4xf32>
  return %1 : tensor<2x4xf32>
}

// -----

// CHECK-LABEL: @identity(
// CHECK-NEXT: return %arg0
func.func @identity(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "tj.view"(%arg0) {index = ["i0"]} : (tensor<4xf32>) -> tensor<4xf32>
  return %0 : tensor<4xf32>
}

// -----

// CHECK-LABEL: @slice_of_transpose(
// CHECK-NEXT: "tj.view"(%arg0) {index = ["0", "i0 + 1"]}
// CHECK-NEXT: return
func.func @slice_of_transpose(%arg0: tensor<2x4xf32>) -> tensor<2xf32> {
  %0 = "tj.view"(%arg0) {index = ["i1", "i0"]} : (tensor<2x4xf32>) -> tensor<4x2xf32>
  %1 = "tj.view"(%0) {index = ["i0 + 1", "0"]} : (tensor<4x2xf32>) -> tensor<2xf32>
  return %1 : tensor<2xf32>
}

// -----

// CHECK-LABEL: @symbolic_reshapes_cancel(
// CHECK-NEXT: return %arg0
func.func @symbolic_reshapes_cancel(%arg0: tensor<?x?xf32, #tj.dims<["m", "n"]>>) -> (tensor<?x?xf32, #tj.dims<["m", "n"]>>) {
  %0 = "tj.view"(%arg0) {index = ["i0//n", "i0%n"]} : (tensor<?x?xf32, #tj.dims<["m", "n"]>>) -> tensor<?xf32, #tj.dims<["m*n"]>>
  %1 = "tj.view"(%0) {index = ["i0*n + i1"]} : (tensor<?xf32, #tj.dims<["m*n"]>>) -> tensor<?x?xf32, #tj.dims<["m", "n"]>>
  return %1 : tensor<?x?xf32, #tj.dims<["m", "n"]>>
}

// -----

// CHECK-LABEL: @inner_view_has_another_user(
// CHECK-NEXT: tj.view
// CHECK-NEXT: return %0, %arg0
func.func @inner_view_has_another_user(%arg0: tensor<2x4xf32>) -> (tensor<4x2xf32>, tensor<2x4xf32>) {
  %0 = "tj.view"(%arg0) {index = ["i1", "i0"]} : (tensor<2x4xf32>) -> tensor<4x2xf32>
  %1 = "tj.view"(%0) {index = ["i1", "i0"]} : (tensor<4x2xf32>) -> tensor<2x4xf32>
  return %0, %1 : tensor<4x2xf32>, tensor<2x4xf32>
}

// -----

// CHECK-LABEL: @prefix_is_no_identity(
// CHECK-NEXT: tj.view
func.func @prefix_is_no_identity(%arg0: tensor<4xf32>) -> tensor<3xf32> {
  %0 = "tj.view"(%arg0) {index = ["i0"]} : (tensor<4xf32>) -> tensor<3xf32>
  return %0 : tensor<3xf32>
}

// -----

// CHECK-LABEL: @square_transpose_is_no_identity(
// CHECK-NEXT: tj.view
func.func @square_transpose_is_no_identity(%arg0: tensor<2x2xf32>) -> tensor<2x2xf32> {
  %0 = "tj.view"(%arg0) {index = ["i1", "i0"]} : (tensor<2x2xf32>) -> tensor<2x2xf32>
  return %0 : tensor<2x2xf32>
}
