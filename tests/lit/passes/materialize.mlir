// RUN: tenjit opt %s --passes materialize | FileCheck %s
// RUN: tenjit opt %s --passes 'materialize{device=cpu}' --device cuda | FileCheck %s
// RUN: tenjit opt %s --passes materialize --device cuda | FileCheck %s --check-prefix GPU

// CHECK-LABEL: @transposed_rows(
// CHECK: %[[C:.*]] = "tj.copy"
// CHECK-NEXT: "tj.matmul"(%[[C]], %arg0)
// A GPU loads its tiles through any view.
// GPU-LABEL: @transposed_rows(
// GPU-NEXT: tj.view
// GPU-NEXT: tj.matmul
func.func @transposed_rows(%arg0: tensor<3x3xf32>) -> tensor<3x3xf32> {
  %0 = "tj.view"(%arg0) {index = ["i1", "i0"]} : (tensor<3x3xf32>) -> tensor<3x3xf32>
  %1 = "tj.matmul"(%0, %arg0) : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<3x3xf32>
  return %1 : tensor<3x3xf32>
}

// -----

// Rows are found by pointer, and the right operand is packed from any layout.
// CHECK-LABEL: @rows_apart(
// CHECK-NOT: tj.copy
// CHECK: tj.matmul
func.func @rows_apart(%arg0: tensor<3x3xf32>) -> tensor<2x3xf32> {
  %0 = "tj.view"(%arg0) {index = ["i1", "i0"]} : (tensor<3x3xf32>) -> tensor<3x3xf32>
  %1 = "tj.view"(%arg0) {index = ["-i0*2 + 2", "i1"]} : (tensor<3x3xf32>) -> tensor<2x3xf32>
  %2 = "tj.matmul"(%1, %0) : (tensor<2x3xf32>, tensor<3x3xf32>) -> tensor<2x3xf32>
  return %2 : tensor<2x3xf32>
}

// -----

// CHECK-LABEL: @halves(
// CHECK-NEXT: %[[A:.*]] = "tj.cast"(%arg0)
// CHECK-NEXT: "tj.matmul"(%[[A]], %arg1) {{.*}} -> tensor<3x3xf32>
// CHECK-NEXT: tj.cast{{.*}} -> tensor<3x3xf16>
// A GPU multiplies halves as they are.
// GPU-LABEL: @halves(
// GPU-NEXT: "tj.matmul"(%arg0, %arg1) {{.*}} -> tensor<3x3xf16>
func.func @halves(%arg0: tensor<3x3xf16>, %arg1: tensor<3x3xf16>) -> tensor<3x3xf16> {
  %0 = "tj.matmul"(%arg0, %arg1) : (tensor<3x3xf16>, tensor<3x3xf16>) -> tensor<3x3xf16>
  return %0 : tensor<3x3xf16>
}

// -----

// CHECK-LABEL: @matrix_times_vector(
// CHECK-NOT: tj.matmul
// CHECK: tj.mul
// CHECK-NEXT: tj.reduce
func.func @matrix_times_vector(%arg0: tensor<3x3xf32>, %arg1: tensor<3x1xf32>) -> tensor<3x1xf32> {
  %0 = "tj.matmul"(%arg0, %arg1) : (tensor<3x3xf32>, tensor<3x1xf32>) -> tensor<3x1xf32>
  return %0 : tensor<3x1xf32>
}

// -----

// A constant is packed ahead, so even one row uses the register tile.
// CHECK-LABEL: @row_times_weight(
// CHECK-NOT: tj.reduce
// CHECK: tj.matmul
func.func @row_times_weight(%arg0: tensor<1x2xf32>) -> tensor<1x2xf32> {
  %0 = "tj.constant"() {value = dense<[[0.000000e+00, 1.000000e+00], [2.000000e+00, 3.000000e+00]]> : tensor<2x2xf32>} : () -> tensor<2x2xf32>
  %1 = "tj.matmul"(%arg0, %0) : (tensor<1x2xf32>, tensor<2x2xf32>) -> tensor<1x2xf32>
  return %1 : tensor<1x2xf32>
}

// -----

// Two pixels of three channels are read as one of six.
// CHECK-LABEL: @few_channels(
// CHECK: index = ["0", "i1 + i2//3", "i2%3"]
// CHECK: tj.conv{{.*}} (tensor<1x4x6xf32>, tensor<1x6x4xf32>)
func.func @few_channels(%arg0: tensor<1x5x3xf32>, %arg1: tensor<2x3x4xf32>) -> tensor<1x4x4xf32> {
  %0 = "tj.conv"(%arg0, %arg1) {dilations = array<i64: 1>, groups = 1 : i64, pad_after = ["0"], pad_before = ["0"], strides = array<i64: 1>} : (tensor<1x5x3xf32>, tensor<2x3x4xf32>) -> tensor<1x4x4xf32>
  return %0 : tensor<1x4x4xf32>
}

// -----

// CHECK-LABEL: @few_channels_dilated(
// CHECK-NEXT: "tj.conv"(%arg0, %arg1)
func.func @few_channels_dilated(%arg0: tensor<1x5x3xf32>, %arg1: tensor<2x3x4xf32>) -> tensor<1x3x4xf32> {
  %0 = "tj.conv"(%arg0, %arg1) {dilations = array<i64: 2>, groups = 1 : i64, pad_after = ["0"], pad_before = ["0"], strides = array<i64: 1>} : (tensor<1x5x3xf32>, tensor<2x3x4xf32>) -> tensor<1x3x4xf32>
  return %0 : tensor<1x3x4xf32>
}

// -----

// They are stored as rows, and summed along those.
// CHECK-LABEL: @few_long_columns(
// CHECK: "tj.copy"({{.*}} -> tensor<3x200xf32>
// CHECK: tj.reduce
func.func @few_long_columns(%arg0: tensor<9x200xf32>, %arg1: tensor<200x3xf32>) -> (tensor<9x3xf32>) {
  %0 = "tj.matmul"(%arg0, %arg1) : (tensor<9x200xf32>, tensor<200x3xf32>) -> tensor<9x3xf32>
  return %0 : tensor<9x3xf32>
}

// -----

// Dot products read the columns where they lie, behind a cast too.
// CHECK-LABEL: @row_times_linear(
// CHECK-NOT: tj.reduce
// CHECK: tj.matmul
func.func @row_times_linear(%x: tensor<1x32xf32>, %w: tensor<200x32xf16>) -> tensor<1x200xf32> {
  %0 = "tj.view"(%w) {index = ["i1", "i0"]} : (tensor<200x32xf16>) -> tensor<32x200xf16>
  %1 = "tj.cast"(%0) : (tensor<32x200xf16>) -> tensor<32x200xf32>
  %2 = "tj.matmul"(%x, %1) : (tensor<1x32xf32>, tensor<32x200xf32>) -> tensor<1x200xf32>
  return %2 : tensor<1x200xf32>
}

// -----

// CHECK-LABEL: @row_times_rows(
// CHECK-NOT: tj.matmul
// CHECK: tj.reduce
func.func @row_times_rows(%x: tensor<1x32xf32>, %w: tensor<32x200xf32>) -> tensor<1x200xf32> {
  %0 = "tj.matmul"(%x, %w) : (tensor<1x32xf32>, tensor<32x200xf32>) -> tensor<1x200xf32>
  return %0 : tensor<1x200xf32>
}

// -----

// Only the depthwise filters are copied, as the other convolution packs its own.
// CHECK-LABEL: @filters_first(
// CHECK: %[[W:.*]] = "tj.copy"({{.*}} -> tensor<3x1x16xf32>
// CHECK-NEXT: "tj.conv"(%arg0, %[[W]])
// CHECK-NOT: tj.copy
func.func @filters_first(%x: tensor<1x9x16xf32>, %u: tensor<16x1x3xf32>, %v: tensor<8x16x3xf32>) -> tensor<1x5x8xf32> {
  %0 = "tj.view"(%u) {index = ["i2", "0", "i0"]} : (tensor<16x1x3xf32>) -> tensor<3x1x16xf32>
  %1 = "tj.conv"(%x, %0) {dilations = array<i64: 1>, groups = 16, pad_after = ["0"], pad_before = ["0"], strides = array<i64: 1>} : (tensor<1x9x16xf32>, tensor<3x1x16xf32>) -> tensor<1x7x16xf32>
  %2 = "tj.view"(%v) {index = ["i2", "i1", "i0"]} : (tensor<8x16x3xf32>) -> tensor<3x16x8xf32>
  %3 = "tj.conv"(%1, %2) {dilations = array<i64: 1>, groups = 1, pad_after = ["0"], pad_before = ["0"], strides = array<i64: 1>} : (tensor<1x7x16xf32>, tensor<3x16x8xf32>) -> tensor<1x5x8xf32>
  return %3 : tensor<1x5x8xf32>
}

// -----

// Heads that share their keys share the copy.
// CHECK-LABEL: @interleaved_heads(
// CHECK: "tj.copy"{{.*}} -> tensor<2x1x100x8xf32>
// CHECK: tj.attention
// GPU-LABEL: @interleaved_heads(
// GPU-NOT: tj.copy
// GPU: tj.attention
func.func @interleaved_heads(%q: tensor<2x3x100x8xf32>, %x: tensor<100x16xf32>) -> tensor<2x3x100x8xf32> {
  %k = "tj.view"(%x) {index = ["i2", "i0*8 + i3"]} : (tensor<100x16xf32>) -> tensor<2x3x100x8xf32>
  %keep = "tj.constant"() {value = dense<1> : tensor<ui8>} : () -> tensor<i1>
  %bias = "tj.constant"() {value = dense<0.0> : tensor<f32>} : () -> tensor<f32>
  %0 = "tj.attention"(%q, %k, %k, %keep, %bias) {fill = 0.0 : f64, scale = 1.0 : f64, zero_nans = false} : (tensor<2x3x100x8xf32>, tensor<2x3x100x8xf32>, tensor<2x3x100x8xf32>, tensor<i1>, tensor<f32>) -> tensor<2x3x100x8xf32>
  return %0 : tensor<2x3x100x8xf32>
}

// -----

// CHECK-LABEL: @few_queries(
// CHECK-NOT: tj.copy
// CHECK: tj.attention
func.func @few_queries(%q: tensor<2x3x20x8xf32>, %x: tensor<100x16xf32>) -> tensor<2x3x20x8xf32> {
  %k = "tj.view"(%x) {index = ["i2", "i0*8 + i3"]} : (tensor<100x16xf32>) -> tensor<2x3x100x8xf32>
  %keep = "tj.constant"() {value = dense<1> : tensor<ui8>} : () -> tensor<i1>
  %bias = "tj.constant"() {value = dense<0.0> : tensor<f32>} : () -> tensor<f32>
  %0 = "tj.attention"(%q, %k, %k, %keep, %bias) {fill = 0.0 : f64, scale = 1.0 : f64, zero_nans = false} : (tensor<2x3x20x8xf32>, tensor<2x3x100x8xf32>, tensor<2x3x100x8xf32>, tensor<i1>, tensor<f32>) -> tensor<2x3x20x8xf32>
  return %0 : tensor<2x3x20x8xf32>
}
