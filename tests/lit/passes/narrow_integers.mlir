// RUN: tenjit opt %s --passes narrow-integers --target x86-64-v3 | FileCheck %s
// RUN: tenjit opt %s --passes 'narrow-integers{dot4=all}' --target x86-64 | FileCheck %s --check-prefix ALL
// RUN: tenjit opt %s --passes 'narrow-integers{dot4=none}' --target x86-64-v3 | FileCheck %s --check-prefix NONE

// CHECK-LABEL: @small(
// CHECK: "tj.matmul"(%arg0, {{.*}} (tensor<5x4xui8>, tensor<4x2xi8>) -> tensor<5x2xi32>
// CHECK-NEXT: return
// NONE-LABEL: @small(
// NONE: tj.matmul{{.*}} (tensor<5x4xi16>, tensor<4x2xi8>)
// NONE-NEXT: return
func.func @small(%x: tensor<5x4xui8>) -> tensor<5x2xi32> {
  %w = "tj.constant"() {value = dense<[[64, 1], [64, 2], [-100, 3], [-28, 4]]> : tensor<4x2xi32>} : () -> tensor<4x2xi32>
  %0 = "tj.cast"(%x) : (tensor<5x4xui8>) -> tensor<5x4xi32>
  %1 = "tj.matmul"(%0, %w) : (tensor<5x4xi32>, tensor<4x2xi32>) -> tensor<5x2xi32>
  return %1 : tensor<5x2xi32>
}

// -----

// 255 * (65 + 64) would saturate.
// CHECK-LABEL: @large(
// CHECK: tj.matmul{{.*}} (tensor<5x4xi16>, tensor<4x2xi8>) -> tensor<5x2xi32>
// CHECK-NEXT: return
// ALL-LABEL: @large(
// ALL: "tj.matmul"(%arg0, {{.*}} (tensor<5x4xui8>, tensor<4x2xi8>)
// ALL-NEXT: return
func.func @large(%x: tensor<5x4xui8>) -> tensor<5x2xi32> {
  %w = "tj.constant"() {value = dense<[[65, 1], [64, 2], [0, 3], [0, 4]]> : tensor<4x2xi32>} : () -> tensor<4x2xi32>
  %0 = "tj.cast"(%x) : (tensor<5x4xui8>) -> tensor<5x4xi32>
  %1 = "tj.matmul"(%0, %w) : (tensor<5x4xi32>, tensor<4x2xi32>) -> tensor<5x2xi32>
  return %1 : tensor<5x2xi32>
}

// -----

// CHECK-LABEL: @shifted(
// CHECK: tj.matmul{{.*}} tensor<4x2xi8>)
// CHECK: tj.reduce
// CHECK: tj.sub
func.func @shifted(%x: tensor<5x4xui8>) -> tensor<5x2xi32> {
  %w = "tj.constant"() {value = dense<[[255, 1], [0, 2], [0, 3], [0, 4]]> : tensor<4x2xi32>} : () -> tensor<4x2xi32>
  %0 = "tj.cast"(%x) : (tensor<5x4xui8>) -> tensor<5x4xi32>
  %1 = "tj.matmul"(%0, %w) : (tensor<5x4xi32>, tensor<4x2xi32>) -> tensor<5x2xi32>
  return %1 : tensor<5x2xi32>
}

// -----

// CHECK-LABEL: @not_bytes(
// CHECK: tj.matmul{{.*}} (tensor<5x4xi32>, tensor<4x2xi32>)
func.func @not_bytes(%x: tensor<5x4xui8>) -> tensor<5x2xi32> {
  %w = "tj.constant"() {value = dense<[[255, 1], [-1, 2], [0, 3], [0, 4]]> : tensor<4x2xi32>} : () -> tensor<4x2xi32>
  %0 = "tj.cast"(%x) : (tensor<5x4xui8>) -> tensor<5x4xi32>
  %1 = "tj.matmul"(%0, %w) : (tensor<5x4xi32>, tensor<4x2xi32>) -> tensor<5x2xi32>
  return %1 : tensor<5x2xi32>
}
