// RUN: tenjit opt %s --passes dce | FileCheck %s

// CHECK-LABEL: @dead_chain(
// CHECK-NEXT: return %arg0
func.func @dead_chain(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "tj.exp"(%arg0) : (tensor<4xf32>) -> tensor<4xf32>
  %1 = "tj.constant"() {value = dense<1.0> : tensor<f32>} : () -> tensor<f32>
  %2 = "tj.add"(%0, %1) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  return %arg0 : tensor<4xf32>
}

// -----

// CHECK-LABEL: @live_part(
// CHECK-NEXT: tj.exp
// CHECK-NEXT: return
func.func @live_part(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "tj.exp"(%arg0) : (tensor<4xf32>) -> tensor<4xf32>
  %1 = "tj.tanh"(%0) : (tensor<4xf32>) -> tensor<4xf32>
  return %0 : tensor<4xf32>
}

// -----

// CHECK-LABEL: @requirement_stays(
// CHECK-NEXT: tj.require
// CHECK-NEXT: return %arg0
func.func @requirement_stays(%arg0: tensor<?xf32, #tj.dims<["n"]>>) -> (tensor<?xf32, #tj.dims<["n"]>>) {
  "tj.require"() {message = "cannot reshape [n] to [2, 2]", zero = "n - 4"} : () -> ()
  %0 = "tj.view"(%arg0) {index = ["i0*2 + i1"]} : (tensor<?xf32, #tj.dims<["n"]>>) -> tensor<2x2xf32>
  return %arg0 : tensor<?xf32, #tj.dims<["n"]>>
}

// -----

// A binding stays for as long as its symbol is used, and a branch for as long as its result is.
// CHECK-LABEL: @control(
// CHECK-NEXT: "tj.bind"(%arg0) {message = "", symbols = ["kept"]}
// CHECK-NEXT: tj.iota
// CHECK-NEXT: return
func.func @control(%arg0: tensor<1xi64>) -> tensor<?xi64, #tj.dims<["kept"]>> {
  "tj.bind"(%arg0) {message = "", symbols = ["kept"]} : (tensor<1xi64>) -> ()
  "tj.bind"(%arg0) {message = "", symbols = ["gone"]} : (tensor<1xi64>) -> ()
  %0 = "tj.holds"() {nonzero = "gone"} : () -> i1
  %1 = scf.if %0 -> tensor<1xi64> {
    scf.yield %arg0 : tensor<1xi64>
  } else {
    scf.yield %arg0 : tensor<1xi64>
  }
  %2 = "tj.iota"() : () -> tensor<?xi64, #tj.dims<["kept"]>>
  return %2 : tensor<?xi64, #tj.dims<["kept"]>>
}
