// RUN: tenjit opt %s --passes simplify | FileCheck %s

// CHECK-LABEL: @neutral_floats(
// CHECK-NEXT: return %arg0
func.func @neutral_floats(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "tj.constant"() {value = dense<1.0> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.mul"(%0, %arg0) : (tensor<f32>, tensor<4xf32>) -> tensor<4xf32>
  %2 = "tj.div"(%1, %0) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  %3 = "tj.constant"() {value = dense<-0.0> : tensor<f32>} : () -> tensor<f32>
  %4 = "tj.add"(%2, %3) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  %5 = "tj.constant"() {value = dense<0.0> : tensor<f32>} : () -> tensor<f32>
  %6 = "tj.sub"(%4, %5) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  return %6 : tensor<4xf32>
}

// -----

// It turns -0.0 into 0.0.
// CHECK-LABEL: @adding_zero(
// CHECK: tj.add
func.func @adding_zero(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "tj.constant"() {value = dense<0.0> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.add"(%arg0, %0) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  return %1 : tensor<4xf32>
}

// -----

// CHECK-LABEL: @adding_integer_zero(
// CHECK-NEXT: return %arg0
func.func @adding_integer_zero(%arg0: tensor<4xi32>) -> tensor<4xi32> {
  %0 = "tj.constant"() {value = dense<0> : tensor<i32>} : () -> tensor<i32>
  %1 = "tj.add"(%0, %arg0) : (tensor<i32>, tensor<4xi32>) -> tensor<4xi32>
  return %1 : tensor<4xi32>
}

// -----

// NaN and infinity must still give NaN.
// CHECK-LABEL: @times_zero(
// CHECK: tj.mul
func.func @times_zero(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "tj.constant"() {value = dense<0.0> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.mul"(%arg0, %0) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  return %1 : tensor<4xf32>
}

// -----

// CHECK-LABEL: @times_integer_zero(
// CHECK-NEXT: dense<0>
// CHECK-NEXT: tj.view
// CHECK-NEXT: return
func.func @times_integer_zero(%arg0: tensor<4xi32>) -> tensor<4xi32> {
  %0 = "tj.constant"() {value = dense<0> : tensor<i32>} : () -> tensor<i32>
  %1 = "tj.mul"(%arg0, %0) : (tensor<4xi32>, tensor<i32>) -> tensor<4xi32>
  return %1 : tensor<4xi32>
}

// -----

// CHECK-LABEL: @double_negation(
// CHECK-NEXT: return %arg0
func.func @double_negation(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "tj.neg"(%arg0) : (tensor<4xf32>) -> tensor<4xf32>
  %1 = "tj.neg"(%0) : (tensor<4xf32>) -> tensor<4xf32>
  return %1 : tensor<4xf32>
}

// -----

// CHECK-LABEL: @constant_condition(
// CHECK-NEXT: return %arg0
func.func @constant_condition(%arg0: tensor<4xf32>, %arg1: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "tj.constant"() {value = dense<0> : tensor<ui8>} : () -> tensor<i1>
  %1 = "tj.select"(%0, %arg1, %arg0) : (tensor<i1>, tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return %1 : tensor<4xf32>
}

// -----

// CHECK-LABEL: @logic(
// CHECK-NEXT: return %arg0
func.func @logic(%arg0: tensor<4xi1>) -> tensor<4xi1> {
  %0 = "tj.constant"() {value = dense<1> : tensor<ui8>} : () -> tensor<i1>
  %1 = "tj.and"(%arg0, %0) : (tensor<4xi1>, tensor<i1>) -> tensor<4xi1>
  %2 = "tj.constant"() {value = dense<0> : tensor<ui8>} : () -> tensor<i1>
  %3 = "tj.or"(%1, %2) : (tensor<4xi1>, tensor<i1>) -> tensor<4xi1>
  %4 = "tj.xor"(%3, %0) : (tensor<4xi1>, tensor<i1>) -> tensor<4xi1>
  %5 = "tj.xor"(%4, %0) : (tensor<4xi1>, tensor<i1>) -> tensor<4xi1>
  return %5 : tensor<4xi1>
}

// -----

// CHECK-LABEL: @and_one_is_a_mask(
// CHECK: tj.and
func.func @and_one_is_a_mask(%arg0: tensor<4xi32>) -> tensor<4xi32> {
  %0 = "tj.constant"() {value = dense<1> : tensor<i32>} : () -> tensor<i32>
  %1 = "tj.and"(%arg0, %0) : (tensor<4xi32>, tensor<i32>) -> tensor<4xi32>
  return %1 : tensor<4xi32>
}

// -----

// CHECK-LABEL: @lossless_casts(
// CHECK-NEXT: return %arg0
func.func @lossless_casts(%arg0: tensor<4xi32>) -> tensor<4xi32> {
  %0 = "tj.cast"(%arg0) : (tensor<4xi32>) -> tensor<4xf64>
  %1 = "tj.cast"(%0) : (tensor<4xf64>) -> tensor<4xi32>
  return %1 : tensor<4xi32>
}

// -----

// CHECK-LABEL: @lossy_casts(
// CHECK-NEXT: tj.cast
// CHECK-NEXT: tj.cast
func.func @lossy_casts(%arg0: tensor<4xi32>) -> tensor<4xi32> {
  %0 = "tj.cast"(%arg0) : (tensor<4xi32>) -> tensor<4xf32>
  %1 = "tj.cast"(%0) : (tensor<4xf32>) -> tensor<4xi32>
  return %1 : tensor<4xi32>
}

// -----

// CHECK-LABEL: @between_halves(
// CHECK-NEXT: tj.cast
// CHECK-NEXT: tj.cast
func.func @between_halves(%arg0: tensor<4xf16>) -> tensor<4xf16> {
  %0 = "tj.cast"(%arg0) : (tensor<4xf16>) -> tensor<4xbf16>
  %1 = "tj.cast"(%0) : (tensor<4xbf16>) -> tensor<4xf16>
  return %1 : tensor<4xf16>
}

// -----

// CHECK-LABEL: @power_of_two(
// CHECK-NEXT: dense<1.250000e-01>
// CHECK-NEXT: tj.mul
func.func @power_of_two(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "tj.constant"() {value = dense<8.0> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.div"(%arg0, %0) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  return %1 : tensor<4xf32>
}

// -----

// CHECK-LABEL: @other_divisor(
// CHECK: tj.div
func.func @other_divisor(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "tj.constant"() {value = dense<3.0> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.div"(%arg0, %0) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  return %1 : tensor<4xf32>
}

// -----

// CHECK-LABEL: @integer_divisor(
// CHECK: tj.div
func.func @integer_divisor(%arg0: tensor<4xi32>) -> tensor<4xi32> {
  %0 = "tj.constant"() {value = dense<8> : tensor<i32>} : () -> tensor<i32>
  %1 = "tj.div"(%arg0, %0) : (tensor<4xi32>, tensor<i32>) -> tensor<4xi32>
  return %1 : tensor<4xi32>
}

// -----

// CHECK-LABEL: @reciprocal_overflows(
// CHECK: tj.div
func.func @reciprocal_overflows(%arg0: tensor<4xf16>) -> tensor<4xf16> {
  %0 = "tj.constant"() {value = dense<9.536740e-07> : tensor<f16>} : () -> tensor<f16>
  %1 = "tj.div"(%arg0, %0) : (tensor<4xf16>, tensor<f16>) -> tensor<4xf16>
  return %1 : tensor<4xf16>
}

// -----

// CHECK-LABEL: @square(
// CHECK-NEXT: "tj.mul"(%arg0, %arg0)
// CHECK-NEXT: return
func.func @square(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "tj.constant"() {value = dense<2.0> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.pow"(%arg0, %0) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  return %1 : tensor<4xf32>
}

// -----

// CHECK-LABEL: @cube(
// CHECK-NEXT: tj.mul
// CHECK-NEXT: tj.mul
// CHECK-NEXT: return
func.func @cube(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "tj.constant"() {value = dense<3.0> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.pow"(%arg0, %0) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  return %1 : tensor<4xf32>
}

// -----

// The powers of -0.0 and -infinity are not their square roots.
// CHECK-LABEL: @root(
// CHECK: tj.sqrt
// CHECK: tj.select
func.func @root(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "tj.constant"() {value = dense<5.000000e-01> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.pow"(%arg0, %0) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  return %1 : tensor<4xf32>
}

// -----

// CHECK-LABEL: @root_of_a_square(
// CHECK-NEXT: tj.mul
// CHECK-NEXT: tj.sqrt
// CHECK-NEXT: return
func.func @root_of_a_square(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "tj.mul"(%arg0, %arg0) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  %1 = "tj.constant"() {value = dense<5.000000e-01> : tensor<f32>} : () -> tensor<f32>
  %2 = "tj.pow"(%0, %1) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  return %2 : tensor<4xf32>
}

// -----

// CHECK-LABEL: @other_power(
// CHECK: tj.pow
func.func @other_power(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "tj.constant"() {value = dense<2.5> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.pow"(%arg0, %0) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  return %1 : tensor<4xf32>
}

// -----

// CHECK-LABEL: @sum_of_one(
// CHECK-NEXT: tj.view
// CHECK-NEXT: return
func.func @sum_of_one(%arg0: tensor<4x1xf32>) -> tensor<4xf32> {
  %0 = "tj.reduce"(%arg0) {axes = array<i64: 1>, kind = "sum"} : (tensor<4x1xf32>) -> tensor<4xf32>
  return %0 : tensor<4xf32>
}

// -----

// CHECK-LABEL: @sum_of_unknown(
// CHECK-NEXT: tj.reduce
func.func @sum_of_unknown(%arg0: tensor<?xf32, #tj.dims<["n"]>>) -> tensor<f32> {
  %0 = "tj.reduce"(%arg0) {axes = array<i64: 0>, kind = "sum"} : (tensor<?xf32, #tj.dims<["n"]>>) -> tensor<f32>
  return %0 : tensor<f32>
}

// -----

// CHECK-LABEL: @broadcast_operands(
// CHECK: tj.exp{{.*}} -> tensor<1x4xf32>
// CHECK-NEXT: tj.view
func.func @broadcast_operands(%arg0: tensor<4xf32>) -> tensor<8x4xf32> {
  %0 = "tj.view"(%arg0) {index = ["i1"]} : (tensor<4xf32>) -> tensor<8x4xf32>
  %1 = "tj.exp"(%0) : (tensor<8x4xf32>) -> tensor<8x4xf32>
  return %1 : tensor<8x4xf32>
}

// -----

// CHECK-LABEL: @part_of_concat(
// CHECK-NEXT: "tj.view"(%arg1) {index = ["i0 + 1"]}
// CHECK-NEXT: return
func.func @part_of_concat(%arg0: tensor<4xf32>, %arg1: tensor<4xf32>) -> tensor<2xf32> {
  %0 = "tj.concat"(%arg0, %arg1) {axis = 0 : i64} : (tensor<4xf32>, tensor<4xf32>) -> tensor<8xf32>
  %1 = "tj.view"(%0) {index = ["i0 + 5"]} : (tensor<8xf32>) -> tensor<2xf32>
  return %1 : tensor<2xf32>
}

// -----

// An inner concatenation is read only if the outer one then goes.
// CHECK-LABEL: @inner_concat(
// CHECK-NEXT: %[[INNER:.*]] = "tj.concat"(%arg0, %arg1)
// CHECK-NEXT: "tj.view"(%[[INNER]]) {index = ["i0 + 3"]}
func.func @inner_concat(%arg0: tensor<4xf32>, %arg1: tensor<4xf32>) -> tensor<2xf32> {
  %0 = "tj.concat"(%arg0, %arg1) {axis = 0 : i64} : (tensor<4xf32>, tensor<4xf32>) -> tensor<8xf32>
  %1 = "tj.concat"(%arg1, %0) {axis = 0 : i64} : (tensor<4xf32>, tensor<8xf32>) -> tensor<12xf32>
  %2 = "tj.view"(%1) {index = ["i0 + 7"]} : (tensor<12xf32>) -> tensor<2xf32>
  return %2 : tensor<2xf32>
}

// -----

// CHECK-LABEL: @inner_concat_of_a_stored_one(
// CHECK: %[[OUTER:.*]] = "tj.concat"(%arg1,
// CHECK-NEXT: "tj.view"(%[[OUTER]]) {index = ["i0 + 7"]}
// CHECK-NEXT: "tj.view"(%arg1) {index = ["i0 + 1"]}
func.func @inner_concat_of_a_stored_one(%arg0: tensor<4xf32>, %arg1: tensor<4xf32>)
    -> (tensor<12xf32>, tensor<2xf32>, tensor<2xf32>) {
  %0 = "tj.concat"(%arg0, %arg1) {axis = 0 : i64} : (tensor<4xf32>, tensor<4xf32>) -> tensor<8xf32>
  %1 = "tj.concat"(%arg1, %0) {axis = 0 : i64} : (tensor<4xf32>, tensor<8xf32>) -> tensor<12xf32>
  %2 = "tj.view"(%1) {index = ["i0 + 7"]} : (tensor<12xf32>) -> tensor<2xf32>
  %3 = "tj.view"(%1) {index = ["i0 + 9"]} : (tensor<12xf32>) -> tensor<2xf32>
  return %1, %2, %3 : tensor<12xf32>, tensor<2xf32>, tensor<2xf32>
}

// -----

// CHECK-LABEL: @across_concat(
// CHECK-NEXT: tj.concat
func.func @across_concat(%arg0: tensor<4xf32>, %arg1: tensor<4xf32>) -> tensor<2xf32> {
  %0 = "tj.concat"(%arg0, %arg1) {axis = 0 : i64} : (tensor<4xf32>, tensor<4xf32>) -> tensor<8xf32>
  %1 = "tj.view"(%0) {index = ["i0 + 3"]} : (tensor<8xf32>) -> tensor<2xf32>
  return %1 : tensor<2xf32>
}
