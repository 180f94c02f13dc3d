// RUN: tenjit opt %s --passes 'expand-fft{device=cuda},expand-complex' | FileCheck %s
// RUN: tenjit opt %s --passes expand-fft,expand-complex | FileCheck %s --check-prefix CPU

// A CPU has a kernel for a length with small factors.
// CPU-LABEL: @fixed(
// CPU-NEXT: "tj.fft"{{.*}}direct
// CPU-NEXT: return
//
// On a GPU, a short fixed length is a product with the DFT matrix.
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

// For a symbolic length, a CPU chooses at the call between its kernel and a convolution.
// CPU-LABEL: @symbolic(
// CPU: scf.if
// CPU-NEXT: "tj.fft"{{.*}}length = "n"
// CPU: } else {
// CPU-COUNT-3: "tj.fft"{{.*}}length = "size_
//
// A GPU always takes the convolution, by three transforms of a power of two.
// CHECK-LABEL: @symbolic(
// CHECK: tj.bind
// CHECK-COUNT-3: scf.while
// CHECK-NOT: tj.fft
func.func @symbolic(%x: tensor<?xf32, #tj.dims<["n"]>>) -> tensor<?x2xf32, #tj.dims<["n", "2"]>> {
  %0 = "tj.fft"(%x, %x) {kind = "ifft", axis = 0, length = "n", power = 1.0}
    : (tensor<?xf32, #tj.dims<["n"]>>, tensor<?xf32, #tj.dims<["n"]>>) -> tensor<?x2xf32, #tj.dims<["n", "2"]>>
  return %0 : tensor<?x2xf32, #tj.dims<["n", "2"]>>
}
