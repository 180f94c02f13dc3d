// RUN: tenjit opt %s --passes fuse,plan-memory | FileCheck %s

// A slot is free once its tenant's last reader has run. An output has no slot.
// CHECK-LABEL: @reuse(
// CHECK: tj.slots = array<i64: 0>
// CHECK: tj.slots = array<i64: 1>
// CHECK: tj.slots = array<i64: 0>
// CHECK: tj.slots = array<i64: -1>
func.func @reuse(%arg0: tensor<3x3xf32>) -> tensor<3x3xf32> {
  %0 = "tj.matmul"(%arg0, %arg0) : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<3x3xf32>
  %1 = "tj.matmul"(%0, %arg0) : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<3x3xf32>
  %2 = "tj.matmul"(%1, %arg0) : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<3x3xf32>
  %3 = "tj.matmul"(%2, %arg0) : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<3x3xf32>
  return %3 : tensor<3x3xf32>
}

// -----

// The first product is read last, through a view that stands right after it.
// CHECK-LABEL: @view_keeps_its_base_alive(
// CHECK: tj.slots = array<i64: 0>
// CHECK: tj.slots = array<i64: 1>
// CHECK: tj.slots = array<i64: 2>
// CHECK: tj.slots = array<i64: -1>
func.func @view_keeps_its_base_alive(%arg0: tensor<3x3xf32>) -> tensor<3x3xf32> {
  %0 = "tj.matmul"(%arg0, %arg0) : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<3x3xf32>
  %1 = "tj.matmul"(%0, %arg0) : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<3x3xf32>
  %2 = "tj.matmul"(%1, %arg0) : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<3x3xf32>
  %3 = "tj.view"(%0) {index = ["i1", "i0"]} : (tensor<3x3xf32>) -> tensor<3x3xf32>
  %4 = "tj.matmul"(%2, %3) : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<3x3xf32>
  return %4 : tensor<3x3xf32>
}

// -----

// The scale_bias overwrites the concatenation's many parts, which die there.
// CHECK-LABEL: @in_place(
// CHECK: tj.concat
// CHECK: tj.slots = array<i64: 0>
// CHECK: tj.scale_bias
// CHECK: tj.slots = array<i64: 0>
// CHECK: tj.matmul
func.func @in_place(%arg0: tensor<3x3xf32>) -> tensor<15x3xf32> {
  %0 = "tj.concat"(%arg0, %arg0) {axis = 0 : i64} : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<6x3xf32>
  %1 = "tj.concat"(%arg0, %arg0) {axis = 0 : i64} : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<6x3xf32>
  %2 = "tj.concat"(%arg0, %1) {axis = 0 : i64} : (tensor<3x3xf32>, tensor<6x3xf32>) -> tensor<9x3xf32>
  %3 = "tj.concat"(%0, %2) {axis = 0 : i64} : (tensor<6x3xf32>, tensor<9x3xf32>) -> tensor<15x3xf32>
  %4 = "tj.scale_bias"(%3) {bias = 1.000000e+00 : f64, scale = 2.000000e+00 : f64} : (tensor<15x3xf32>) -> tensor<15x3xf32>
  %5 = "tj.matmul"(%4, %arg0) : (tensor<15x3xf32>, tensor<3x3xf32>) -> tensor<15x3xf32>
  return %5 : tensor<15x3xf32>
}

// -----

// CHECK-LABEL: @not_in_place_when_read_later(
// CHECK: tj.concat
// CHECK: tj.slots = array<i64: 0>
// CHECK: tj.scale_bias
// CHECK: tj.slots = array<i64: 1>
// CHECK: tj.matmul
func.func @not_in_place_when_read_later(%arg0: tensor<3x3xf32>) -> tensor<15x3xf32> {
  %0 = "tj.concat"(%arg0, %arg0) {axis = 0 : i64} : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<6x3xf32>
  %1 = "tj.concat"(%arg0, %arg0) {axis = 0 : i64} : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<6x3xf32>
  %2 = "tj.concat"(%arg0, %1) {axis = 0 : i64} : (tensor<3x3xf32>, tensor<6x3xf32>) -> tensor<9x3xf32>
  %3 = "tj.concat"(%0, %2) {axis = 0 : i64} : (tensor<6x3xf32>, tensor<9x3xf32>) -> tensor<15x3xf32>
  %4 = "tj.scale_bias"(%3) {bias = 1.000000e+00 : f64, scale = 2.000000e+00 : f64} : (tensor<15x3xf32>) -> tensor<15x3xf32>
  %5 = "tj.matmul"(%4, %arg0) : (tensor<15x3xf32>, tensor<3x3xf32>) -> tensor<15x3xf32>
  %6 = "tj.add"(%5, %3) : (tensor<15x3xf32>, tensor<15x3xf32>) -> tensor<15x3xf32>
  return %6 : tensor<15x3xf32>
}

// -----

// CHECK-LABEL: @not_in_place_through_a_transpose(
// CHECK: tj.matmul
// CHECK: tj.slots = array<i64: 0>
// CHECK: tj.sub
// CHECK: tj.slots = array<i64: 1>
// CHECK: tj.matmul
func.func @not_in_place_through_a_transpose(%arg0: tensor<3x3xf32>) -> tensor<3x3xf32> {
  %0 = "tj.matmul"(%arg0, %arg0) : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<3x3xf32>
  %1 = "tj.view"(%0) {index = ["i1", "i0"]} : (tensor<3x3xf32>) -> tensor<3x3xf32>
  %2 = "tj.sub"(%0, %1) : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<3x3xf32>
  %3 = "tj.matmul"(%2, %arg0) : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<3x3xf32>
  return %3 : tensor<3x3xf32>
}

// -----

// What a loop reads keeps its slot until the loop ends. One carry is overwritten in place. The other
// is read after its successor is written, so that takes another slot, and the two are swapped.
// CHECK-LABEL: @loop(
// CHECK: tj.exp
// CHECK: tj.slots = array<i64: [[OUTER:[0-9]+]]>
// CHECK: scf.while
// CHECK-NOT: tj.slots = array<i64: [[OUTER]]>
// CHECK: tj.slots = array<i64: 3>
// CHECK: tj.slots = array<i64: 1>
// CHECK: tj.iteration = ["iteration"], tj.slots = array<i64: 1, 2>
func.func @loop(%arg0: tensor<?xf32, #tj.dims<["n"]>>, %x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "tj.exp"(%x) : (tensor<4xf32>) -> tensor<4xf32>
  %1 = "tj.copy"(%x) : (tensor<4xf32>) -> tensor<4xf32>
  %2 = "tj.neg"(%x) : (tensor<4xf32>) -> tensor<4xf32>
  %3:2 = scf.while (%a = %1, %b = %2) : (tensor<4xf32>, tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {
    %4 = "tj.holds"() {nonzero = "n - iteration"} : () -> i1
    scf.condition(%4) %a, %b : tensor<4xf32>, tensor<4xf32>
  } do {
  ^bb0(%a: tensor<4xf32>, %b: tensor<4xf32>):
    %4 = "tj.mul"(%b, %0) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
    %5 = "tj.add"(%a, %b) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
    scf.yield %5, %4 : tensor<4xf32>, tensor<4xf32>
  } attributes {tj.iteration = ["iteration"]}
  %6 = "tj.add"(%3#0, %3#1) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return %6 : tensor<4xf32>
}
