// RUN: tenjit opt %s --passes expand-linalg | FileCheck %s --check-prefixes CHECK,CPU
// RUN: tenjit opt %s --passes 'expand-linalg{device=cuda}' | FileCheck %s --check-prefixes CHECK,GPU

// A large matrix is padded to whole panels. Each takes a product, and then a loop over its columns.
// CHECK-LABEL: @large(
// CHECK: scf.while{{.*}}tensor<96x104x1xf64>
// CHECK: "tj.matmul"
// CHECK: scf.while{{.*}}tensor<32x?x1xf64
// CHECK: "tj.sqrt"
// CHECK-NOT: tj.cholesky
func.func @large(%a: tensor<70x70xf64>) -> tensor<70x70xf64> {
  %0 = "tj.cholesky"(%a) : (tensor<70x70xf64>) -> tensor<70x70xf64>
  return %0 : tensor<70x70xf64>
}

// -----

// Small matrices lie side by side: 16 at a time on a CPU, and all at once on a GPU.
// CHECK-LABEL: @small(
// CPU: scf.while{{.*}}tensor<7x16x3x3xf32>
// CPU: scf.while{{.*}}tensor<3x3x16xf32>
// GPU: scf.while{{.*}}tensor<3x3x100xf32>
// CHECK-NOT: tj.matmul
// CHECK: return
func.func @small(%a: tensor<100x3x3xf32>) -> tensor<100x3x3xf32> {
  %0 = "tj.cholesky"(%a) : (tensor<100x3x3xf32>) -> tensor<100x3x3xf32>
  return %0 : tensor<100x3x3xf32>
}

// -----

// A solution and a determinant share one search for pivots.
// CHECK-LABEL: @shared(
// CHECK: "tj.bind"
// CHECK-NOT: "tj.bind"
// CHECK: return
func.func @shared(%a: tensor<4x4xf32>, %b: tensor<4x1xf32>) -> (tensor<4x1xf32>, tensor<f32>) {
  %0 = "tj.solve"(%a, %b) : (tensor<4x4xf32>, tensor<4x1xf32>) -> tensor<4x1xf32>
  %1 = "tj.determinant"(%a) {part = "sign"} : (tensor<4x4xf32>) -> tensor<f32>
  return %0, %1 : tensor<4x1xf32>, tensor<f32>
}

// -----

// Q is not formed where only R is used, so there is one loop.
// CHECK-LABEL: @unused(
// CHECK: scf.while
// CHECK-NOT: scf.while
// CHECK: return
func.func @unused(%a: tensor<5x3xf32>) -> tensor<3x3xf32> {
  %0 = "tj.qr"(%a) {part = "r"} : (tensor<5x3xf32>) -> tensor<3x3xf32>
  %1 = "tj.qr"(%a) {part = "q"} : (tensor<5x3xf32>) -> tensor<5x3xf32>
  return %0 : tensor<3x3xf32>
}
