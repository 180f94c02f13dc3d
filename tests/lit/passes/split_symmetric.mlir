// RUN: tenjit opt %s --passes split-symmetric | FileCheck %s

// CHECK-LABEL: @mirrored(
// CHECK: %[[UPPER:.*]] = "tj.matmul"{{.*}} {upper}
// CHECK: %[[LOWER:.*]] = "tj.view"(%[[UPPER]]) {index = ["i1", "i0"]}
// CHECK: "tj.select"(%{{.*}}, %[[UPPER]], %[[LOWER]])
func.func @mirrored(%x: tensor<300x130xf32>) -> tensor<130x130xf32> {
  %0 = "tj.view"(%x) {index = ["i1", "i0"]} : (tensor<300x130xf32>) -> tensor<130x300xf32>
  %1 = "tj.matmul"(%0, %x) : (tensor<130x300xf32>, tensor<300x130xf32>) -> tensor<130x130xf32>
  return %1 : tensor<130x130xf32>
}

// -----

// CHECK-LABEL: @a_square_is_not_symmetric(
// CHECK-NEXT: tj.matmul
// CHECK-NEXT: return
func.func @a_square_is_not_symmetric(%x: tensor<256x256xf32>) -> tensor<256x256xf32> {
  %0 = "tj.matmul"(%x, %x) : (tensor<256x256xf32>, tensor<256x256xf32>) -> tensor<256x256xf32>
  return %0 : tensor<256x256xf32>
}

// -----

// CHECK-LABEL: @shallow(
// CHECK-NOT: upper
func.func @shallow(%x: tensor<30x130xf32>) -> tensor<130x130xf32> {
  %0 = "tj.view"(%x) {index = ["i1", "i0"]} : (tensor<30x130xf32>) -> tensor<130x30xf32>
  %1 = "tj.matmul"(%0, %x) : (tensor<130x30xf32>, tensor<30x130xf32>) -> tensor<130x130xf32>
  return %1 : tensor<130x130xf32>
}
