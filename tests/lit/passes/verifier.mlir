// RUN: not tenjit opt %s 2>&1 | FileCheck %s --implicit-check-not=Traceback

// CHECK: :[[#@LINE+2]]:8: unregistered operation 'tj.frobnicate'
func.func @unknown_op(%x: tensor<4xf32>) {
  %0 = "tj.frobnicate"(%x) : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

// CHECK: builtin.unrealized_conversion_cast has no place in a tj function
func.func @foreign_op(%x: tensor<4xf32>) {
  %0 = builtin.unrealized_conversion_cast %x : tensor<4xf32> to tensor<4xi32>
  return
}

// -----

// CHECK: expects exactly 2 operands, but got 1
func.func @operand_count(%x: tensor<4xf32>) {
  %0 = "tj.add"(%x) : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

// CHECK: tj.exp gives float32[4], not float32[5]
func.func @wrong_result(%x: tensor<4xf32>) {
  %0 = "tj.exp"(%x) : (tensor<4xf32>) -> tensor<5xf32>
  return
}

// -----

// CHECK: exp expects another element type, got int32[4]
func.func @wrong_element_type(%x: tensor<4xi32>) {
  %0 = "tj.exp"(%x) : (tensor<4xi32>) -> tensor<4xi32>
  return
}

// -----

// CHECK: tj.exp has no attribute 'base'
func.func @unknown_attribute(%x: tensor<4xf32>) {
  %0 = "tj.exp"(%x) {base = 2} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

// CHECK: attribute "bias" is expected
func.func @missing_attribute(%x: tensor<4xf32>) {
  %0 = "tj.scale_bias"(%x) {scale = 2.0} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

// CHECK: tj.reduce has a malformed 'kind'
func.func @malformed_attribute(%x: tensor<4xf32>) {
  %0 = "tj.reduce"(%x) {kind = "mean", axes = array<i64: 0>} : (tensor<4xf32>) -> tensor<f32>
  return
}

// -----

// CHECK: reduce expects distinct, ascending axes
func.func @missing_axis(%x: tensor<4xf32>) {
  %0 = "tj.reduce"(%x) {kind = "sum", axes = array<i64: 1>} : (tensor<4xf32>) -> tensor<f32>
  return
}

// -----

// CHECK: matmul expects matrices
func.func @matrices(%x: tensor<2x3xf32>) {
  %0 = "tj.matmul"(%x, %x) : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>
  return
}

// -----

// CHECK: view expects one index for each axis
func.func @index_count(%x: tensor<2x3xf32>) {
  %0 = "tj.view"(%x) {index = ["i0"]} : (tensor<2x3xf32>) -> tensor<2xf32>
  return
}

// -----

// CHECK: needs #tj.dims to name its dynamic sizes
func.func @unnamed_size(%x: tensor<?xf32>) {
  return
}

// -----

// CHECK: an input's size must be an integer or a symbol, got n + 1
func.func @compound_input_size(%x: tensor<?xf32, #tj.dims<["n + 1"]>>) {
  return
}

// -----

// CHECK: tj.sizes uses the symbol 'n', which nothing defines
func.func @free_symbol(%x: tensor<4xf32>) {
  %0 = "tj.sizes"() {values = ["n"]} : () -> tensor<1xi64>
  return
}

// -----

// CHECK: matmul expects one type of number, got float32[2, 2] and bfloat16[2, 2]
func.func @mixed_matmul(%x: tensor<2x2xf32>, %w: tensor<2x2xbf16>) {
  %0 = "tj.matmul"(%x, %w) : (tensor<2x2xf32>, tensor<2x2xbf16>) -> tensor<2x2xf32>
  return
}

// -----

// CHECK: matmul expects one type of number, got uint8[2, 2] and int8[2, 2]
func.func @mixed_bytes(%x: tensor<2x2xui8>, %w: tensor<2x2xi8>) {
  %0 = "tj.matmul"(%x, %w) : (tensor<2x2xui8>, tensor<2x2xi8>) -> tensor<2x2xi32>
  return
}

// -----

// CHECK: matmul expects one type of number, got float16[2, 2] and bfloat16[2, 2]
func.func @neither_is_narrower(%x: tensor<2x2xf16>, %w: tensor<2x2xbf16>) {
  %0 = "tj.matmul"(%x, %w) {narrow} : (tensor<2x2xf16>, tensor<2x2xbf16>) -> tensor<2x2xf32>
  return
}

// -----

// CHECK: tj.matmul has a malformed 'narrow'
func.func @flag_with_a_value(%x: tensor<2x2xf32>, %w: tensor<2x2xf16>) {
  %0 = "tj.matmul"(%x, %w) {narrow = false} : (tensor<2x2xf32>, tensor<2x2xf16>) -> tensor<2x2xf32>
  return
}

// -----

// CHECK: conv expects one type of number, got bfloat16[1, 2, 2] and float32[1, 2, 2]
func.func @mixed_conv(%x: tensor<1x2x2xbf16>, %w: tensor<1x2x2xf32>) {
  %0 = "tj.conv"(%x, %w) {strides = array<i64: 1>, dilations = array<i64: 1>, pad_before = ["0"], pad_after = ["0"], groups = 1} : (tensor<1x2x2xbf16>, tensor<1x2x2xf32>) -> tensor<1x2x2xf32>
  return
}

// -----

// CHECK: attention expects one type of float
func.func @mixed_attention(%q: tensor<2x2xf32>, %k: tensor<2x2xf16>, %keep: tensor<i1>, %bias: tensor<f32>) {
  %0 = "tj.attention"(%q, %k, %k, %keep, %bias) {scale = 1.0, fill = 0.0, zero_nans = false} : (tensor<2x2xf32>, tensor<2x2xf16>, tensor<2x2xf16>, tensor<i1>, tensor<f32>) -> tensor<2x2xf32>
  return
}
