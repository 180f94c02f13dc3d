// RUN: tenjit opt %s --passes choose-layouts,compose-views | FileCheck %s

// CHECK-LABEL: @between_convolutions(
// CHECK: %[[C:.*]] = "tj.conv"
// CHECK: %[[E:.*]] = "tj.exp"(%[[C]])
// CHECK: %[[A:.*]] = "tj.add"(%[[E]], %[[C]])
// CHECK: "tj.conv"(%[[A]], 
func.func @between_convolutions(%arg0: tensor<1x2x5xf32>, %arg1: tensor<2x2x1xf32>) -> tensor<1x2x5xf32> {
  %0 = "tj.view"(%arg1) {index = ["i2", "i1", "0"]} : (tensor<2x2x1xf32>) -> tensor<1x2x2xf32>
  %1 = "tj.view"(%arg0) {index = ["0", "i2", "i1"]} : (tensor<1x2x5xf32>) -> tensor<1x5x2xf32>
  %2 = "tj.conv"(%1, %0) {dilations = array<i64: 1>, groups = 1 : i64, pad_after = ["0"], pad_before = ["0"], strides = array<i64: 1>} : (tensor<1x5x2xf32>, tensor<1x2x2xf32>) -> tensor<1x5x2xf32>
  %3 = "tj.view"(%2) {index = ["0", "i2", "i1"]} : (tensor<1x5x2xf32>) -> tensor<1x2x5xf32>
  %4 = "tj.exp"(%3) : (tensor<1x2x5xf32>) -> tensor<1x2x5xf32>
  %5 = "tj.view"(%2) {index = ["0", "i2", "i1"]} : (tensor<1x5x2xf32>) -> tensor<1x2x5xf32>
  %6 = "tj.add"(%4, %5) : (tensor<1x2x5xf32>, tensor<1x2x5xf32>) -> tensor<1x2x5xf32>
  %7 = "tj.view"(%arg1) {index = ["i2", "i1", "0"]} : (tensor<2x2x1xf32>) -> tensor<1x2x2xf32>
  %8 = "tj.view"(%6) {index = ["0", "i2", "i1"]} : (tensor<1x2x5xf32>) -> tensor<1x5x2xf32>
  %9 = "tj.conv"(%8, %7) {dilations = array<i64: 1>, groups = 1 : i64, pad_after = ["0"], pad_before = ["0"], strides = array<i64: 1>} : (tensor<1x5x2xf32>, tensor<1x2x2xf32>) -> tensor<1x5x2xf32>
  %10 = "tj.view"(%9) {index = ["0", "i2", "i1"]} : (tensor<1x5x2xf32>) -> tensor<1x2x5xf32>
  return %10 : tensor<1x2x5xf32>
}

// -----

// The channel axis becomes the last.
// CHECK-LABEL: @concat(
// CHECK: %[[C:.*]] = "tj.conv"
// CHECK: "tj.concat"(%[[C]], %[[C]]) {axis = 2 
func.func @concat(%arg0: tensor<1x2x5xf32>, %arg1: tensor<2x2x1xf32>) -> tensor<1x4x5xf32> {
  %0 = "tj.view"(%arg1) {index = ["i2", "i1", "0"]} : (tensor<2x2x1xf32>) -> tensor<1x2x2xf32>
  %1 = "tj.view"(%arg0) {index = ["0", "i2", "i1"]} : (tensor<1x2x5xf32>) -> tensor<1x5x2xf32>
  %2 = "tj.conv"(%1, %0) {dilations = array<i64: 1>, groups = 1 : i64, pad_after = ["0"], pad_before = ["0"], strides = array<i64: 1>} : (tensor<1x5x2xf32>, tensor<1x2x2xf32>) -> tensor<1x5x2xf32>
  %3 = "tj.view"(%2) {index = ["0", "i2", "i1"]} : (tensor<1x5x2xf32>) -> tensor<1x2x5xf32>
  %4 = "tj.view"(%2) {index = ["0", "i2", "i1"]} : (tensor<1x5x2xf32>) -> tensor<1x2x5xf32>
  %5 = "tj.concat"(%3, %4) {axis = 1 : i64} : (tensor<1x2x5xf32>, tensor<1x2x5xf32>) -> tensor<1x4x5xf32>
  return %5 : tensor<1x4x5xf32>
}

// -----

// One operand is transposed whichever layout is taken, and the pass must still end.
// CHECK-LABEL: @both_ways_round(
// CHECK: tj.add
// CHECK-NOT: tj.add
func.func @both_ways_round(%arg0: tensor<1x2x2xf32>, %arg1: tensor<2x2x1xf32>) -> tensor<1x2x2xf32> {
  %0 = "tj.view"(%arg1) {index = ["i2", "i1", "0"]} : (tensor<2x2x1xf32>) -> tensor<1x2x2xf32>
  %1 = "tj.view"(%arg0) {index = ["0", "i2", "i1"]} : (tensor<1x2x2xf32>) -> tensor<1x2x2xf32>
  %2 = "tj.conv"(%1, %0) {dilations = array<i64: 1>, groups = 1 : i64, pad_after = ["0"], pad_before = ["0"], strides = array<i64: 1>} : (tensor<1x2x2xf32>, tensor<1x2x2xf32>) -> tensor<1x2x2xf32>
  %3 = "tj.view"(%2) {index = ["0", "i2", "i1"]} : (tensor<1x2x2xf32>) -> tensor<1x2x2xf32>
  %4 = "tj.add"(%3, %2) : (tensor<1x2x2xf32>, tensor<1x2x2xf32>) -> tensor<1x2x2xf32>
  return %4 : tensor<1x2x2xf32>
}

// -----

// CHECK-LABEL: @not_from_a_convolution(
// CHECK: %[[V:.*]] = "tj.view"(%arg0)
// CHECK-NEXT: "tj.exp"(%[[V]])
func.func @not_from_a_convolution(%arg0: tensor<1x2x5xf32>) -> tensor<1x5x2xf32> {
  %0 = "tj.view"(%arg0) {index = ["0", "i2", "i1"]} : (tensor<1x2x5xf32>) -> tensor<1x5x2xf32>
  %1 = "tj.exp"(%0) : (tensor<1x5x2xf32>) -> tensor<1x5x2xf32>
  return %1 : tensor<1x5x2xf32>
}

// -----

// CHECK-LABEL: @not_with_channels_reversed(
// CHECK: tj.conv
// CHECK-NEXT: tj.view
// CHECK-NEXT: tj.exp
// CHECK-NEXT: return
func.func @not_with_channels_reversed(%arg0: tensor<1x2x5xf32>, %arg1: tensor<2x2x1xf32>) -> tensor<1x2x5xf32> {
  %0 = "tj.view"(%arg1) {index = ["i2", "i1", "0"]} : (tensor<2x2x1xf32>) -> tensor<1x2x2xf32>
  %1 = "tj.view"(%arg0) {index = ["0", "i2", "i1"]} : (tensor<1x2x5xf32>) -> tensor<1x5x2xf32>
  %2 = "tj.conv"(%1, %0) {dilations = array<i64: 1>, groups = 1 : i64, pad_after = ["0"], pad_before = ["0"], strides = array<i64: 1>} : (tensor<1x5x2xf32>, tensor<1x2x2xf32>) -> tensor<1x5x2xf32>
  %3 = "tj.view"(%2) {index = ["0", "i2", "-i1 + 1"]} : (tensor<1x5x2xf32>) -> tensor<1x2x5xf32>
  %4 = "tj.exp"(%3) : (tensor<1x2x5xf32>) -> tensor<1x2x5xf32>
  return %4 : tensor<1x2x5xf32>
}

// -----

// Some of the channels, upsampled.
// CHECK-LABEL: @through_a_slice_and_a_repeat(
// CHECK: "tj.exp"({{.*}}) : (tensor<1x10x2xf32>)
func.func @through_a_slice_and_a_repeat(%arg0: tensor<1x5x2xf32>, %arg1: tensor<1x2x4xf32>) -> tensor<1x2x10xf32> {
  %0 = "tj.conv"(%arg0, %arg1) {dilations = array<i64: 1>, groups = 1 : i64, pad_after = ["0"], pad_before = ["0"], strides = array<i64: 1>} : (tensor<1x5x2xf32>, tensor<1x2x4xf32>) -> tensor<1x5x4xf32>
  %1 = "tj.view"(%0) {index = ["0", "i2//2", "i1+2"]} : (tensor<1x5x4xf32>) -> tensor<1x2x10xf32>
  %2 = "tj.exp"(%1) : (tensor<1x2x10xf32>) -> tensor<1x2x10xf32>
  return %2 : tensor<1x2x10xf32>
}

// -----

// A value for each row, spread along it, is contiguous along axis 1 and yet no transpose.
// CHECK-LABEL: @not_for_a_broadcast(
// CHECK: "tj.add"({{.*}}) : (tensor<1x5x4xf32>, tensor<1x5x4xf32>)
func.func @not_for_a_broadcast(%arg0: tensor<1x5x2xf32>, %arg1: tensor<1x2x4xf32>) -> tensor<1x5x4xf32> {
  %0 = "tj.conv"(%arg0, %arg1) {dilations = array<i64: 1>, groups = 1 : i64, pad_after = ["0"], pad_before = ["0"], strides = array<i64: 1>} : (tensor<1x5x2xf32>, tensor<1x2x4xf32>) -> tensor<1x5x4xf32>
  %1 = "tj.reduce"(%0) {axes = array<i64: 2>, kind = "sum"} : (tensor<1x5x4xf32>) -> tensor<1x5xf32>
  %2 = "tj.view"(%1) {index = ["0", "i1"]} : (tensor<1x5xf32>) -> tensor<1x5x4xf32>
  %3 = "tj.add"(%0, %2) : (tensor<1x5x4xf32>, tensor<1x5x4xf32>) -> tensor<1x5x4xf32>
  return %3 : tensor<1x5x4xf32>
}
