// RUN: tenjit opt %s --passes expand-complex | FileCheck %s

// An input has a last axis for its parts, and a real result stays as it is.
// CHECK: func.func @main(%[[Z:.*]]: tensor<4x2xf32> {{.*}}) -> tensor<4xf32>
// CHECK-SAME: tj.complex_inputs = array<i64: 0>
// CHECK: %[[A:.*]] = "tj.view"(%[[Z]]) {index = ["i0", "0"]}
// CHECK: %[[B:.*]] = "tj.view"(%[[Z]]) {index = ["i0", "1"]}
// CHECK: %[[AA:.*]] = "tj.mul"(%[[A]], %[[A]])
// CHECK: %[[BB:.*]] = "tj.mul"(%[[B]], %[[B]])
// CHECK: %[[R:.*]] = "tj.sub"(%[[AA]], %[[BB]])
// CHECK-NEXT: return %[[R]]
func.func @main(%z: tensor<4xcomplex<f32>>) -> tensor<4xf32> {
  %0 = "tj.mul"(%z, %z) : (tensor<4xcomplex<f32>>, tensor<4xcomplex<f32>>) -> tensor<4xcomplex<f32>>
  %1 = "tj.real"(%0) : (tensor<4xcomplex<f32>>) -> tensor<4xf32>
  return %1 : tensor<4xf32>
}

// -----

// Parts that still lie side by side are not taken apart.
// CHECK: tj.complex_outputs = array<i64: 0>
// CHECK-NEXT: %[[V:.*]] = "tj.view"(%{{.*}}) {index = ["i0*2", "i1"]}
// CHECK-NEXT: return %[[V]] : tensor<2x2xf64>
func.func @main(%z: tensor<4xcomplex<f64>>) -> tensor<2xcomplex<f64>> {
  %0 = "tj.view"(%z) {index = ["i0*2"]} : (tensor<4xcomplex<f64>>) -> tensor<2xcomplex<f64>>
  return %0 : tensor<2xcomplex<f64>>
}

// -----

// CHECK: %[[R:.*]]:2 = scf.if %{{.*}} -> (tensor<f32>, tensor<f32>)
// CHECK: scf.yield %{{.*}}, %{{.*}} : tensor<f32>, tensor<f32>
// CHECK-NOT: complex<
// CHECK: return %[[R]]#1
func.func @main(%x: tensor<?xf32, #tj.dims<["n"]>>) -> tensor<f32> {
  %c = "tj.constant"() {value = dense<[1.0, 2.0]> : tensor<2xf32>} : () -> tensor<complex<f32>>
  %0 = "tj.holds"() {nonzero = "n"} : () -> i1
  %1 = scf.if %0 -> tensor<complex<f32>> {
    %2 = "tj.neg"(%c) : (tensor<complex<f32>>) -> tensor<complex<f32>>
    scf.yield %2 : tensor<complex<f32>>
  } else {
    scf.yield %c : tensor<complex<f32>>
  }
  %3 = "tj.imag"(%1) : (tensor<complex<f32>>) -> tensor<f32>
  return %3 : tensor<f32>
}
