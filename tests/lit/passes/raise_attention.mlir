// RUN: tenjit opt %s --passes raise-attention | FileCheck %s

// CHECK-LABEL: @plain(
// CHECK-NEXT: %[[KEEP:.*]] = "tj.constant"() {value = dense<1>
// CHECK-NEXT: %[[BIAS:.*]] = "tj.constant"() {value = dense<-0.0
// CHECK-NEXT: "tj.attention"(%arg0, %arg1, %arg2, %[[KEEP]], %[[BIAS]])
// CHECK-SAME: scale = 1.000000e+00 : f64, zero_nans = false
// CHECK-NEXT: return
func.func @plain(%arg0: tensor<2x4xf32>, %arg1: tensor<3x4xf32>, %arg2: tensor<3x5xf32>) -> tensor<2x5xf32> {
  %0 = "tj.view"(%arg1) {index = ["i1", "i0"]} : (tensor<3x4xf32>) -> tensor<4x3xf32>
  %1 = "tj.matmul"(%arg0, %0) : (tensor<2x4xf32>, tensor<4x3xf32>) -> tensor<2x3xf32>
  %2 = "tj.softmax"(%1) {axes = array<i64: 1>} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %3 = "tj.matmul"(%2, %arg2) : (tensor<2x3xf32>, tensor<3x5xf32>) -> tensor<2x5xf32>
  return %3 : tensor<2x5xf32>
}

// -----

// CHECK-LABEL: @scales(
// CHECK: "tj.attention"(%arg0, %arg1, %arg2,
// CHECK-SAME: scale = 1.500000e+00
func.func @scales(%arg0: tensor<2x4xf32>, %arg1: tensor<3x4xf32>, %arg2: tensor<3x5xf32>) -> tensor<2x5xf32> {
  %0 = "tj.constant"() {value = dense<2.0> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.mul"(%arg0, %0) : (tensor<2x4xf32>, tensor<f32>) -> tensor<2x4xf32>
  %2 = "tj.constant"() {value = dense<3.0> : tensor<f32>} : () -> tensor<f32>
  %3 = "tj.mul"(%arg1, %2) : (tensor<3x4xf32>, tensor<f32>) -> tensor<3x4xf32>
  %4 = "tj.view"(%3) {index = ["i1", "i0"]} : (tensor<3x4xf32>) -> tensor<4x3xf32>
  %5 = "tj.matmul"(%1, %4) : (tensor<2x4xf32>, tensor<4x3xf32>) -> tensor<2x3xf32>
  %6 = "tj.constant"() {value = dense<4.0> : tensor<f32>} : () -> tensor<f32>
  %7 = "tj.div"(%5, %6) : (tensor<2x3xf32>, tensor<f32>) -> tensor<2x3xf32>
  %8 = "tj.softmax"(%7) {axes = array<i64: 1>} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %9 = "tj.matmul"(%8, %arg2) : (tensor<2x3xf32>, tensor<3x5xf32>) -> tensor<2x5xf32>
  return %9 : tensor<2x5xf32>
}

// -----

// CHECK-LABEL: @mask_and_bias(
// CHECK-NEXT: "tj.attention"(%arg0, %arg1, %arg2, %arg3, %arg4) {fill = -9.000000e+00
func.func @mask_and_bias(%arg0: tensor<2x4xf32>, %arg1: tensor<3x4xf32>, %arg2: tensor<3x5xf32>, %arg3: tensor<2x3xi1>, %arg4: tensor<2x3xf32>) -> tensor<2x5xf32> {
  %0 = "tj.view"(%arg1) {index = ["i1", "i0"]} : (tensor<3x4xf32>) -> tensor<4x3xf32>
  %1 = "tj.matmul"(%arg0, %0) : (tensor<2x4xf32>, tensor<4x3xf32>) -> tensor<2x3xf32>
  %2 = "tj.constant"() {value = dense<-9.0> : tensor<f32>} : () -> tensor<f32>
  %3 = "tj.select"(%arg3, %1, %2) : (tensor<2x3xi1>, tensor<2x3xf32>, tensor<f32>) -> tensor<2x3xf32>
  %4 = "tj.add"(%arg4, %3) : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>
  %5 = "tj.softmax"(%4) {axes = array<i64: 1>} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %6 = "tj.matmul"(%5, %arg2) : (tensor<2x3xf32>, tensor<3x5xf32>) -> tensor<2x5xf32>
  return %6 : tensor<2x5xf32>
}

// -----

// CHECK-LABEL: @inverse_mask(
// CHECK: %[[KEEP:.*]] = "tj.xor"(%arg3
// CHECK: "tj.attention"(%arg0, %arg1, %arg2, %[[KEEP]],
func.func @inverse_mask(%arg0: tensor<2x4xf32>, %arg1: tensor<3x4xf32>, %arg2: tensor<3x5xf32>, %arg3: tensor<2x3xi1>) -> tensor<2x5xf32> {
  %0 = "tj.view"(%arg1) {index = ["i1", "i0"]} : (tensor<3x4xf32>) -> tensor<4x3xf32>
  %1 = "tj.matmul"(%arg0, %0) : (tensor<2x4xf32>, tensor<4x3xf32>) -> tensor<2x3xf32>
  %2 = "tj.constant"() {value = dense<-9.0> : tensor<f32>} : () -> tensor<f32>
  %3 = "tj.select"(%arg3, %2, %1) : (tensor<2x3xi1>, tensor<f32>, tensor<2x3xf32>) -> tensor<2x3xf32>
  %4 = "tj.softmax"(%3) {axes = array<i64: 1>} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %5 = "tj.matmul"(%4, %arg2) : (tensor<2x3xf32>, tensor<3x5xf32>) -> tensor<2x5xf32>
  return %5 : tensor<2x5xf32>
}

// -----

// CHECK-LABEL: @zero_bias(
// CHECK: %[[BIAS:.*]] = "tj.constant"() {value = dense<-0.0
// CHECK-NEXT: "tj.attention"({{.*}}, %[[BIAS]])
func.func @zero_bias(%arg0: tensor<2x4xf32>, %arg1: tensor<3x4xf32>, %arg2: tensor<3x5xf32>) -> tensor<2x5xf32> {
  %0 = "tj.view"(%arg1) {index = ["i1", "i0"]} : (tensor<3x4xf32>) -> tensor<4x3xf32>
  %1 = "tj.matmul"(%arg0, %0) : (tensor<2x4xf32>, tensor<4x3xf32>) -> tensor<2x3xf32>
  %2 = "tj.constant"() {value = dense<0.0> : tensor<f32>} : () -> tensor<f32>
  %3 = "tj.view"(%2) {index = []} : (tensor<f32>) -> tensor<2x3xf32>
  %4 = "tj.add"(%1, %3) : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>
  %5 = "tj.softmax"(%4) {axes = array<i64: 1>} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %6 = "tj.matmul"(%5, %arg2) : (tensor<2x3xf32>, tensor<3x5xf32>) -> tensor<2x5xf32>
  return %6 : tensor<2x5xf32>
}

// -----

// CHECK-LABEL: @zeroed_nans(
// CHECK: tj.attention
// CHECK-SAME: zero_nans = true
func.func @zeroed_nans(%arg0: tensor<2x4xf32>, %arg1: tensor<3x4xf32>, %arg2: tensor<3x5xf32>) -> tensor<2x5xf32> {
  %0 = "tj.view"(%arg1) {index = ["i1", "i0"]} : (tensor<3x4xf32>) -> tensor<4x3xf32>
  %1 = "tj.matmul"(%arg0, %0) : (tensor<2x4xf32>, tensor<4x3xf32>) -> tensor<2x3xf32>
  %2 = "tj.softmax"(%1) {axes = array<i64: 1>} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %3 = "tj.equal"(%2, %2) : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xi1>
  %4 = "tj.constant"() {value = dense<1> : tensor<ui8>} : () -> tensor<i1>
  %5 = "tj.xor"(%3, %4) : (tensor<2x3xi1>, tensor<i1>) -> tensor<2x3xi1>
  %6 = "tj.constant"() {value = dense<0.0> : tensor<f32>} : () -> tensor<f32>
  %7 = "tj.select"(%5, %6, %2) : (tensor<2x3xi1>, tensor<f32>, tensor<2x3xf32>) -> tensor<2x3xf32>
  %8 = "tj.matmul"(%7, %arg2) : (tensor<2x3xf32>, tensor<3x5xf32>) -> tensor<2x5xf32>
  return %8 : tensor<2x5xf32>
}

// -----

// CHECK-LABEL: @merged_heads(
// CHECK: "tj.attention"(%arg0, %arg1, %arg2,
// CHECK-NEXT: return
func.func @merged_heads(%arg0: tensor<6x2x4xf32>, %arg1: tensor<6x2x4xf32>, %arg2: tensor<6x2x4xf32>) -> tensor<6x2x4xf32> {
  %0 = "tj.view"(%arg1) {index = ["i0", "i2", "i1"]} : (tensor<6x2x4xf32>) -> tensor<6x4x2xf32>
  %1 = "tj.matmul"(%arg0, %0) : (tensor<6x2x4xf32>, tensor<6x4x2xf32>) -> tensor<6x2x2xf32>
  %2 = "tj.view"(%1) {index = ["i0*3 + i1", "i2", "i3"]} : (tensor<6x2x2xf32>) -> tensor<2x3x2x2xf32>
  %3 = "tj.softmax"(%2) {axes = array<i64: 3>} : (tensor<2x3x2x2xf32>) -> tensor<2x3x2x2xf32>
  %4 = "tj.view"(%3) {index = ["i0//3", "i0%3", "i1", "i2"]} : (tensor<2x3x2x2xf32>) -> tensor<6x2x2xf32>
  %5 = "tj.matmul"(%4, %arg2) : (tensor<6x2x2xf32>, tensor<6x2x4xf32>) -> tensor<6x2x4xf32>
  return %5 : tensor<6x2x4xf32>
}

// -----

// CHECK-LABEL: @nans_become_one(
// CHECK-NOT: tj.attention
func.func @nans_become_one(%arg0: tensor<2x4xf32>, %arg1: tensor<3x4xf32>, %arg2: tensor<3x5xf32>) -> tensor<2x5xf32> {
  %0 = "tj.view"(%arg1) {index = ["i1", "i0"]} : (tensor<3x4xf32>) -> tensor<4x3xf32>
  %1 = "tj.matmul"(%arg0, %0) : (tensor<2x4xf32>, tensor<4x3xf32>) -> tensor<2x3xf32>
  %2 = "tj.softmax"(%1) {axes = array<i64: 1>} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %3 = "tj.equal"(%2, %2) : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xi1>
  %4 = "tj.constant"() {value = dense<1> : tensor<ui8>} : () -> tensor<i1>
  %5 = "tj.xor"(%3, %4) : (tensor<2x3xi1>, tensor<i1>) -> tensor<2x3xi1>
  %6 = "tj.constant"() {value = dense<1.0> : tensor<f32>} : () -> tensor<f32>
  %7 = "tj.select"(%5, %6, %2) : (tensor<2x3xi1>, tensor<f32>, tensor<2x3xf32>) -> tensor<2x3xf32>
  %8 = "tj.matmul"(%7, %arg2) : (tensor<2x3xf32>, tensor<3x5xf32>) -> tensor<2x5xf32>
  return %8 : tensor<2x5xf32>
}

// -----

// CHECK-LABEL: @softmax_over_queries(
// CHECK-NOT: tj.attention
func.func @softmax_over_queries(%arg0: tensor<2x4xf32>, %arg1: tensor<3x4xf32>, %arg2: tensor<3x5xf32>) -> tensor<2x5xf32> {
  %0 = "tj.view"(%arg1) {index = ["i1", "i0"]} : (tensor<3x4xf32>) -> tensor<4x3xf32>
  %1 = "tj.matmul"(%arg0, %0) : (tensor<2x4xf32>, tensor<4x3xf32>) -> tensor<2x3xf32>
  %2 = "tj.softmax"(%1) {axes = array<i64: 0>} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %3 = "tj.matmul"(%2, %arg2) : (tensor<2x3xf32>, tensor<3x5xf32>) -> tensor<2x5xf32>
  return %3 : tensor<2x5xf32>
}

// -----

// CHECK-LABEL: @some_of_the_keys(
// CHECK-NOT: tj.attention
func.func @some_of_the_keys(%arg0: tensor<2x4xf32>, %arg1: tensor<3x4xf32>, %arg2: tensor<2x5xf32>) -> tensor<2x5xf32> {
  %0 = "tj.view"(%arg1) {index = ["i1", "i0"]} : (tensor<3x4xf32>) -> tensor<4x3xf32>
  %1 = "tj.matmul"(%arg0, %0) : (tensor<2x4xf32>, tensor<4x3xf32>) -> tensor<2x3xf32>
  %2 = "tj.softmax"(%1) {axes = array<i64: 1>} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %3 = "tj.view"(%2) {index = ["i0", "i1"]} : (tensor<2x3xf32>) -> tensor<2x2xf32>
  %4 = "tj.matmul"(%3, %arg2) : (tensor<2x2xf32>, tensor<2x5xf32>) -> tensor<2x5xf32>
  return %4 : tensor<2x5xf32>
}

// -----

// CHECK-LABEL: @scaled_bias(
// CHECK-NOT: tj.attention
func.func @scaled_bias(%arg0: tensor<2x4xf32>, %arg1: tensor<3x4xf32>, %arg2: tensor<3x5xf32>, %arg3: tensor<2x3xf32>) -> tensor<2x5xf32> {
  %0 = "tj.view"(%arg1) {index = ["i1", "i0"]} : (tensor<3x4xf32>) -> tensor<4x3xf32>
  %1 = "tj.matmul"(%arg0, %0) : (tensor<2x4xf32>, tensor<4x3xf32>) -> tensor<2x3xf32>
  %2 = "tj.add"(%1, %arg3) : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>
  %3 = "tj.constant"() {value = dense<2.0> : tensor<f32>} : () -> tensor<f32>
  %4 = "tj.mul"(%2, %3) : (tensor<2x3xf32>, tensor<f32>) -> tensor<2x3xf32>
  %5 = "tj.softmax"(%4) {axes = array<i64: 1>} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %6 = "tj.matmul"(%5, %arg2) : (tensor<2x3xf32>, tensor<3x5xf32>) -> tensor<2x5xf32>
  return %6 : tensor<2x5xf32>
}

// -----

// CHECK-LABEL: @scale_overflows(
// CHECK-NOT: tj.attention
func.func @scale_overflows(%arg0: tensor<2x4xf32>, %arg1: tensor<3x4xf32>, %arg2: tensor<3x5xf32>) -> tensor<2x5xf32> {
  %0 = "tj.constant"() {value = dense<1.000000e+30> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.mul"(%arg0, %0) : (tensor<2x4xf32>, tensor<f32>) -> tensor<2x4xf32>
  %2 = "tj.mul"(%arg1, %0) : (tensor<3x4xf32>, tensor<f32>) -> tensor<3x4xf32>
  %3 = "tj.view"(%2) {index = ["i1", "i0"]} : (tensor<3x4xf32>) -> tensor<4x3xf32>
  %4 = "tj.matmul"(%1, %3) : (tensor<2x4xf32>, tensor<4x3xf32>) -> tensor<2x3xf32>
  %5 = "tj.softmax"(%4) {axes = array<i64: 1>} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %6 = "tj.matmul"(%5, %arg2) : (tensor<2x3xf32>, tensor<3x5xf32>) -> tensor<2x5xf32>
  return %6 : tensor<2x5xf32>
}

// -----

// CHECK-LABEL: @weights_have_another_user(
// CHECK-NOT: tj.attention
func.func @weights_have_another_user(%arg0: tensor<2x4xf32>, %arg1: tensor<3x4xf32>, %arg2: tensor<3x5xf32>) -> (tensor<2x3xf32>, tensor<2x5xf32>) {
  %0 = "tj.view"(%arg1) {index = ["i1", "i0"]} : (tensor<3x4xf32>) -> tensor<4x3xf32>
  %1 = "tj.matmul"(%arg0, %0) : (tensor<2x4xf32>, tensor<4x3xf32>) -> tensor<2x3xf32>
  %2 = "tj.softmax"(%1) {axes = array<i64: 1>} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %3 = "tj.matmul"(%2, %arg2) : (tensor<2x3xf32>, tensor<3x5xf32>) -> tensor<2x5xf32>
  return %2, %3 : tensor<2x3xf32>, tensor<2x5xf32>
}

// -----

// CHECK-LABEL: @scores_have_another_user(
// CHECK-NOT: tj.attention
func.func @scores_have_another_user(%arg0: tensor<2x4xf32>, %arg1: tensor<3x4xf32>, %arg2: tensor<3x5xf32>) -> (tensor<2x3xf32>, tensor<2x5xf32>) {
  %0 = "tj.view"(%arg1) {index = ["i1", "i0"]} : (tensor<3x4xf32>) -> tensor<4x3xf32>
  %1 = "tj.matmul"(%arg0, %0) : (tensor<2x4xf32>, tensor<4x3xf32>) -> tensor<2x3xf32>
  %2 = "tj.softmax"(%1) {axes = array<i64: 1>} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %3 = "tj.matmul"(%2, %arg2) : (tensor<2x3xf32>, tensor<3x5xf32>) -> tensor<2x5xf32>
  return %1, %3 : tensor<2x3xf32>, tensor<2x5xf32>
}

// -----

// CHECK-LABEL: @zeroed_rows(
// CHECK: tj.attention
// CHECK: tj.select
func.func @zeroed_rows(%q: tensor<2x4xf32>, %k: tensor<4x3xf32>, %v: tensor<3x5xf32>, %blank: tensor<2xi1>) -> tensor<2x5xf32> {
  %0 = "tj.matmul"(%q, %k) : (tensor<2x4xf32>, tensor<4x3xf32>) -> tensor<2x3xf32>
  %1 = "tj.softmax"(%0) {axes = array<i64: 1>} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %2 = "tj.view"(%blank) {index = ["i0"]} : (tensor<2xi1>) -> tensor<2x3xi1>
  %3 = "tj.constant"() {value = dense<0.0> : tensor<f32>} : () -> tensor<f32>
  %4 = "tj.select"(%2, %3, %1) : (tensor<2x3xi1>, tensor<f32>, tensor<2x3xf32>) -> tensor<2x3xf32>
  %5 = "tj.matmul"(%4, %v) : (tensor<2x3xf32>, tensor<3x5xf32>) -> tensor<2x5xf32>
  return %5 : tensor<2x5xf32>
}

// -----

// CHECK-LABEL: @zeroed_keys(
// CHECK-NOT: tj.attention
func.func @zeroed_keys(%q: tensor<2x4xf32>, %k: tensor<4x3xf32>, %v: tensor<3x5xf32>, %blank: tensor<2x3xi1>) -> tensor<2x5xf32> {
  %0 = "tj.matmul"(%q, %k) : (tensor<2x4xf32>, tensor<4x3xf32>) -> tensor<2x3xf32>
  %1 = "tj.softmax"(%0) {axes = array<i64: 1>} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %2 = "tj.constant"() {value = dense<0.0> : tensor<f32>} : () -> tensor<f32>
  %3 = "tj.select"(%blank, %2, %1) : (tensor<2x3xi1>, tensor<f32>, tensor<2x3xf32>) -> tensor<2x3xf32>
  %4 = "tj.matmul"(%3, %v) : (tensor<2x3xf32>, tensor<3x5xf32>) -> tensor<2x5xf32>
  return %4 : tensor<2x5xf32>
}
