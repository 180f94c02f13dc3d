// RUN: tenjit opt %s --passes 'narrow-to-bfloat16{unit=dot rounds=true}' | FileCheck %s --check-prefixes CHECK,ROUNDS
// RUN: tenjit opt %s --passes 'narrow-to-bfloat16{unit=dot}' | FileCheck %s --check-prefixes CHECK,EXACT
// RUN: tenjit opt %s --passes narrow-to-bfloat16 --target x86-64-v4 --precision bf16 | FileCheck %s --check-prefix PLAIN

// PLAIN-NOT: narrow

// CHECK-LABEL: @float32(
// ROUNDS: "tj.cast"(%arg0) {flush}
// ROUNDS: "tj.matmul"{{.*}} {narrow} : (tensor<5x16xbf16>, tensor<16x16xbf16>) -> tensor<5x16xf32>
// EXACT-NOT: bf16
func.func @float32(%x: tensor<5x16xf32>) -> tensor<5x16xf32> {
  %w = "tj.constant"() {value = dense<0.5> : tensor<16x16xf32>} : () -> tensor<16x16xf32>
  %y = "tj.matmul"(%x, %w) : (tensor<5x16xf32>, tensor<16x16xf32>) -> tensor<5x16xf32>
  return %y : tensor<5x16xf32>
}

// -----

// CHECK-LABEL: @bfloat16(
// CHECK: %[[SUMS:.*]] = "tj.matmul"(%arg0, %arg0) {narrow} {{.*}} -> tensor<32x32xf32>
// CHECK-NEXT: "tj.cast"(%[[SUMS]])
func.func @bfloat16(%x: tensor<32x32xbf16>) -> tensor<32x32xbf16> {
  %y = "tj.matmul"(%x, %x) : (tensor<32x32xbf16>, tensor<32x32xbf16>) -> tensor<32x32xbf16>
  return %y : tensor<32x32xbf16>
}
