// RUN: tenjit opt %s --passes pack-weights --target x86-64 | FileCheck %s
// RUN: tenjit opt %s --passes 'pack-weights{layout=panels vector-bytes=16, registers=16 tiles=true}' --target x86-64-v4 | FileCheck %s
// RUN: tenjit opt %s --passes pack-weights --device cuda | FileCheck %s --check-prefix GPU
// RUN: tenjit opt %s --passes 'pack-weights{layout=padded}' --target x86-64 | FileCheck %s --check-prefix GPU

// Three columns are padded to one vector of four.
// CHECK-LABEL: @constant(
// CHECK: dense<{{.*}}[0.000000e+00, 1.000000e+00, 2.000000e+00, 0.000000e+00], [3.000000e+00, {{.*}} tensor<1x1x2x4xf32>
// CHECK-NEXT: %[[V:.*]] = "tj.view"{{.*}} ["0", "0", "i0", "i1"]
// CHECK-NEXT: "tj.matmul"(%arg0, %[[V]])
// GPU-LABEL: @constant(
// GPU: tj.constant{{.*}} tensor<1x1x2x4xf32>
func.func @constant(%arg0: tensor<5x2xf32>) -> tensor<5x3xf32> {
  %0 = "tj.constant"() {value = dense<[[0.000000e+00, 1.000000e+00, 2.000000e+00], [3.000000e+00, 4.000000e+00, 5.000000e+00]]> : tensor<2x3xf32>} : () -> tensor<2x3xf32>
  %1 = "tj.matmul"(%arg0, %0) : (tensor<5x2xf32>, tensor<2x3xf32>) -> tensor<5x3xf32>
  return %1 : tensor<5x3xf32>
}

// -----

// CHECK-LABEL: @two_panels(
// CHECK: ["0", "i1//8", "0", "i1%8"]} : (tensor<1x2x1x8xf32>)
// On a GPU a matrix is one panel.
// GPU-LABEL: @two_panels(
// GPU: ["0", "0", "0", "i1"]} : (tensor<1x1x1x16xf32>)
func.func @two_panels(%arg0: tensor<5x1xf32>) -> tensor<5x16xf32> {
  %0 = "tj.constant"() {value = dense<[[0.000000e+00, 1.000000e+00, 2.000000e+00, 3.000000e+00, 4.000000e+00, 5.000000e+00, 6.000000e+00, 7.000000e+00, 8.000000e+00, 9.000000e+00, 1.000000e+01, 1.100000e+01, 1.200000e+01, 1.300000e+01, 1.400000e+01, 1.500000e+01]]> : tensor<1x16xf32>} : () -> tensor<1x16xf32>
  %1 = "tj.matmul"(%arg0, %0) : (tensor<5x1xf32>, tensor<1x16xf32>) -> tensor<5x16xf32>
  return %1 : tensor<5x16xf32>
}

// -----

// Two products by one weight share its packed copy.
// CHECK-LABEL: @shared(
// CHECK: %[[V:.*]] = "tj.view"
// CHECK-NEXT: tj.matmul{{.*}}, %[[V]])
// CHECK-NEXT: tj.matmul{{.*}}, %[[V]])
func.func @shared(%arg0: tensor<5x2xf32>) -> tensor<5x2xf32> {
  %0 = "tj.constant"() {value = dense<[[0.000000e+00, 1.000000e+00], [2.000000e+00, 3.000000e+00]]> : tensor<2x2xf32>} : () -> tensor<2x2xf32>
  %1 = "tj.matmul"(%arg0, %0) : (tensor<5x2xf32>, tensor<2x2xf32>) -> tensor<5x2xf32>
  %2 = "tj.matmul"(%1, %0) : (tensor<5x2xf32>, tensor<2x2xf32>) -> tensor<5x2xf32>
  return %2 : tensor<5x2xf32>
}

// -----

// CHECK-LABEL: @input(
// CHECK-NEXT: "tj.matmul"(%arg0, %arg1)
func.func @input(%arg0: tensor<5x2xf32>, %arg1: tensor<2x3xf32>) -> tensor<5x3xf32> {
  %0 = "tj.matmul"(%arg0, %arg1) : (tensor<5x2xf32>, tensor<2x3xf32>) -> tensor<5x3xf32>
  return %0 : tensor<5x3xf32>
}

// -----

// Packing would make the constant larger.
// CHECK-LABEL: @broadcast(
// CHECK-NEXT: tj.constant{{.*}} -> tensor<3xf32>
func.func @broadcast(%arg0: tensor<5x2xf32>) -> tensor<5x3xf32> {
  %0 = "tj.constant"() {value = dense<[0.000000e+00, 1.000000e+00, 2.000000e+00]> : tensor<3xf32>} : () -> tensor<3xf32>
  %1 = "tj.view"(%0) {index = ["i1"]} : (tensor<3xf32>) -> tensor<2x3xf32>
  %2 = "tj.matmul"(%arg0, %1) : (tensor<5x2xf32>, tensor<2x3xf32>) -> tensor<5x3xf32>
  return %2 : tensor<5x3xf32>
}
