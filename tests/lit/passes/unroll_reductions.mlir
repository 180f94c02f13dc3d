// RUN: tenjit opt %s --passes unroll-reductions | FileCheck %s

// CHECK-LABEL: @points(
// CHECK-NEXT: index = ["i0", "0"]
// CHECK-NEXT: index = ["i0", "1"]
// CHECK-NEXT: index = ["i0", "2"]
// CHECK-NEXT: tj.max
// CHECK-NEXT: tj.max
// CHECK-NOT: tj.reduce
func.func @points(%arg0: tensor<1000x3xf32>) -> tensor<1000xf32> {
  %0 = "tj.reduce"(%arg0) {kind = "max", axes = array<i64: 1>} : (tensor<1000x3xf32>) -> tensor<1000xf32>
  return %0 : tensor<1000xf32>
}

// -----

// Halves are summed in float32, from 0.
// CHECK-LABEL: @squares_of_halves(
// CHECK-COUNT-4: tj.add{{.*}} -> tensor<300xf32>
// CHECK: tj.cast{{.*}} -> tensor<300xf16>
func.func @squares_of_halves(%arg0: tensor<2x300x2xf16>) -> tensor<300xf16> {
  %0 = "tj.reduce"(%arg0) {kind = "sum", axes = array<i64: 0, 2>} : (tensor<2x300x2xf16>) -> tensor<300xf16>
  return %0 : tensor<300xf16>
}

// -----

// CHECK-LABEL: @too_long_and_too_few(
// CHECK-COUNT-2: tj.reduce
func.func @too_long_and_too_few(%arg0: tensor<1000x5xf32>, %arg1: tensor<10x3xf32>) -> (tensor<1000xf32>, tensor<10xf32>) {
  %0 = "tj.reduce"(%arg0) {kind = "sum", axes = array<i64: 1>} : (tensor<1000x5xf32>) -> tensor<1000xf32>
  %1 = "tj.reduce"(%arg1) {kind = "sum", axes = array<i64: 1>} : (tensor<10x3xf32>) -> tensor<10xf32>
  return %0, %1 : tensor<1000xf32>, tensor<10xf32>
}

// -----

// Points by a 3 x 3 matrix.
// CHECK-LABEL: @tiny_matrix(
// CHECK-NOT: tj.{{matmul|reduce}}
// CHECK: return
func.func @tiny_matrix(%arg0: tensor<300x3xf32>, %arg1: tensor<3x3xf32>) -> (tensor<300x3xf32>) {
  %0 = "tj.matmul"(%arg0, %arg1) : (tensor<300x3xf32>, tensor<3x3xf32>) -> tensor<300x3xf32>
  return %0 : tensor<300x3xf32>
}

// -----

// Each place picks its part.
// CHECK-LABEL: @stacked(
// CHECK-NOT: tj.concat
// CHECK: tj.select
func.func @stacked(%arg0: tensor<300x1xf32>, %arg1: tensor<300x2xf32>) -> (tensor<300x3xf32>) {
  %0 = "tj.concat"(%arg0, %arg1) {axis = 1 : i64} : (tensor<300x1xf32>, tensor<300x2xf32>) -> tensor<300x3xf32>
  return %0 : tensor<300x3xf32>
}

// -----

// Along the first axis, the parts are long runs.
// CHECK-LABEL: @long_parts(
// CHECK: tj.concat
func.func @long_parts(%arg0: tensor<1x300xf32>, %arg1: tensor<2x300xf32>) -> (tensor<3x300xf32>) {
  %0 = "tj.concat"(%arg0, %arg1) {axis = 0 : i64} : (tensor<1x300xf32>, tensor<2x300xf32>) -> tensor<3x300xf32>
  return %0 : tensor<3x300xf32>
}
