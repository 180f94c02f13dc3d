// RUN: tenjit opt %s --passes quantize-products --target x86-64-v3 --precision int8 | FileCheck %s
// RUN: tenjit opt %s --passes quantize-products --target x86-64-v3 | FileCheck %s --check-prefix PLAIN
// RUN: tenjit opt %s --passes quantize-products --target x86-64 --precision int8 | FileCheck %s --check-prefix PLAIN
// RUN: tenjit opt %s --passes 'quantize-products{dot4=all tiles=true}' | FileCheck %s --check-prefix PLAIN

// A matrix unit is so fast on bfloat16 that products of this size gain nothing by bytes.
// PLAIN-NOT: quantize_rows

// A row's four last bytes are its scale. Each column's scale follows the product.
// CHECK-LABEL: @constant_weights(
// CHECK: %[[ROWS:.*]] = "tj.quantize_rows"(%arg0, {{.*}} -> tensor<5x68xui8>
// CHECK: %[[SUMS:.*]] = "tj.matmul"(%[[ROWS]], {{.*}} {narrow, scaled} : (tensor<5x68xui8>, tensor<68x64xi8>) -> tensor<5x64xf32>
// CHECK: "tj.mul"(%[[SUMS]],
func.func @constant_weights(%x: tensor<5x64xf32>) -> tensor<5x64xf32> {
  %w = "tj.constant"() {value = dense<0.5> : tensor<64x64xf32>} : () -> tensor<64x64xf32>
  %y = "tj.matmul"(%x, %w) : (tensor<5x64xf32>, tensor<64x64xf32>) -> tensor<5x64xf32>
  return %y : tensor<5x64xf32>
}

// -----

// CHECK-LABEL: @too_few_columns(
// CHECK-NOT: quantize_rows
func.func @too_few_columns(%x: tensor<5x64xf32>) -> tensor<5x8xf32> {
  %w = "tj.constant"() {value = dense<0.5> : tensor<64x8xf32>} : () -> tensor<64x8xf32>
  %y = "tj.matmul"(%x, %w) : (tensor<5x64xf32>, tensor<64x8xf32>) -> tensor<5x8xf32>
  return %y : tensor<5x8xf32>
}

// -----

// CHECK-LABEL: @weights_that_are_inputs(
// CHECK-NEXT: "tj.matmul"(%arg0, %arg0)
func.func @weights_that_are_inputs(%x: tensor<64x64xf32>) -> tensor<64x64xf32> {
  %y = "tj.matmul"(%x, %x) : (tensor<64x64xf32>, tensor<64x64xf32>) -> tensor<64x64xf32>
  return %y : tensor<64x64xf32>
}
