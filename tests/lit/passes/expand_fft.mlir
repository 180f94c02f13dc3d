// RUN: tenjit opt %s --passes expand-fft,expand-complex | FileCheck %s

// A fixed length is a product with the DFT matrix.
// CHECK-LABEL: @fixed(
// CHECK-NOT: tj.fft
// CHECK: "tj.matmul"{{.*}}tensor<8x8xf32>) -> tensor<3x8xf32>
// CHECK-NOT: scf.while
// CHECK: return
func.func @fixed(%x: tensor<3x8xf32>) -> tensor<3x8x2xf32> {
  %0 = "tj.fft"(%x, %x) {kind = "fft", axis = 1, length = "8", power = 0.0}
    : (tensor<3x8xf32>, tensor<3x8xf32>) -> tensor<3x8x2xf32>
  return %0 : tensor<3x8x2xf32>
}

// -----

// A symbolic one is a convolution, by three transforms of a power of two.
// CHECK-LABEL: @symbolic(
// CHECK: tj.bind
// CHECK-COUNT-3: scf.while
// CHECK-NOT: tj.fft
func.func @symbolic(%x: tensor<?xf32, #tj.dims<["n"]>>) -> tensor<?x2xf32, #tj.dims<["n", "2"]>> {
  %0 = "tj.fft"(%x, %x) {kind = "ifft", axis = 0, length = "n", power = 1.0}
    : (tensor<?xf32, #tj.dims<["n"]>>, tensor<?xf32, #tj.dims<["n"]>>) -> tensor<?x2xf32, #tj.dims<["n", "2"]>>
  return %0 : tensor<?x2xf32, #tj.dims<["n", "2"]>>
}
