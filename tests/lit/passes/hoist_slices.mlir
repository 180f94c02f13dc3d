// RUN: tenjit opt %s --passes hoist-slices | FileCheck %s

// The residual has two users, which take the same row.
// CHECK-LABEL: @first_row(
// CHECK: "tj.matmul"{{.*}} (tensor<1x4xf32>, tensor<4x4xf32>)
// CHECK: "tj.softmax"{{.*}} (tensor<1x4xf32>)
// CHECK: "tj.add"{{.*}} (tensor<1x4xf32>, tensor<1x4xf32>)
func.func @first_row(%x: tensor<8x4xf32>, %w: tensor<4x4xf32>) -> tensor<4xf32> {
  %0 = "tj.matmul"(%x, %w) : (tensor<8x4xf32>, tensor<4x4xf32>) -> tensor<8x4xf32>
  %1 = "tj.softmax"(%0) {axes = array<i64: 1>} : (tensor<8x4xf32>) -> tensor<8x4xf32>
  %2 = "tj.add"(%0, %1) : (tensor<8x4xf32>, tensor<8x4xf32>) -> tensor<8x4xf32>
  %3 = "tj.view"(%2) {index = ["0", "i0"]} : (tensor<8x4xf32>) -> tensor<4xf32>
  return %3 : tensor<4xf32>
}

// -----

// CHECK-LABEL: @along_the_mixed_axis(
// CHECK-NEXT: "tj.softmax"(%arg0)
func.func @along_the_mixed_axis(%x: tensor<8x4xf32>) -> tensor<8xf32> {
  %0 = "tj.softmax"(%x) {axes = array<i64: 1>} : (tensor<8x4xf32>) -> tensor<8x4xf32>
  %1 = "tj.view"(%0) {index = ["i0", "0"]} : (tensor<8x4xf32>) -> tensor<8xf32>
  return %1 : tensor<8xf32>
}

// -----

// CHECK-LABEL: @different_rows(
// CHECK-NEXT: "tj.exp"(%arg0)
func.func @different_rows(%x: tensor<8x4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {
  %0 = "tj.exp"(%x) : (tensor<8x4xf32>) -> tensor<8x4xf32>
  %1 = "tj.view"(%0) {index = ["0", "i0"]} : (tensor<8x4xf32>) -> tensor<4xf32>
  %2 = "tj.view"(%0) {index = ["1", "i0"]} : (tensor<8x4xf32>) -> tensor<4xf32>
  return %1, %2 : tensor<4xf32>, tensor<4xf32>
}

// -----

// The view is empty, so its row need not exist. That row of the left operand would not be empty.
// CHECK-LABEL: @no_columns(
// CHECK-NEXT: "tj.matmul"(%arg0, %arg1)
func.func @no_columns(%x: tensor<?x4xf32, #tj.dims<["n", "4"]>>, %w: tensor<4x0xf32>) -> tensor<0xf32> {
  %0 = "tj.matmul"(%x, %w) : (tensor<?x4xf32, #tj.dims<["n", "4"]>>, tensor<4x0xf32>) -> tensor<?x0xf32, #tj.dims<["n", "0"]>>
  %1 = "tj.view"(%0) {index = ["0", "i0"]} : (tensor<?x0xf32, #tj.dims<["n", "0"]>>) -> tensor<0xf32>
  return %1 : tensor<0xf32>
}
