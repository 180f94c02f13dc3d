// RUN: tenjit opt %s --passes quantize-weights --weights q4_0 | FileCheck %s
// RUN: tenjit opt %s --passes 'quantize-weights{format=q4_0}' | FileCheck %s

// A constant whose depth is whole blocks.
// CHECK-LABEL: @rounded(
// CHECK: "tj.dequantize"({{.*}}) {bits = 4 : i64, zero = 8 : i64}
// CHECK: tj.matmul
func.func @rounded(%arg0: tensor<3x32xf32>) -> (tensor<3x2xf32>) {
  %0 = "tj.constant"() {value = dense<[[0.000000e+00, 1.000000e+00], [2.000000e+00, 3.000000e+00], [4.000000e+00, 5.000000e+00], [6.000000e+00, 7.000000e+00], [8.000000e+00, 9.000000e+00], [1.000000e+01, 1.100000e+01], [1.200000e+01, 1.300000e+01], [1.400000e+01, 1.500000e+01], [1.600000e+01, 1.700000e+01], [1.800000e+01, 1.900000e+01], [2.000000e+01, 2.100000e+01], [2.200000e+01, 2.300000e+01], [2.400000e+01, 2.500000e+01], [2.600000e+01, 2.700000e+01], [2.800000e+01, 2.900000e+01], [3.000000e+01, 3.100000e+01], [3.200000e+01, 3.300000e+01], [3.400000e+01, 3.500000e+01], [3.600000e+01, 3.700000e+01], [3.800000e+01, 3.900000e+01], [4.000000e+01, 4.100000e+01], [4.200000e+01, 4.300000e+01], [4.400000e+01, 4.500000e+01], [4.600000e+01, 4.700000e+01], [4.800000e+01, 4.900000e+01], [5.000000e+01, 5.100000e+01], [5.200000e+01, 5.300000e+01], [5.400000e+01, 5.500000e+01], [5.600000e+01, 5.700000e+01], [5.800000e+01, 5.900000e+01], [6.000000e+01, 6.100000e+01], [6.200000e+01, 6.300000e+01]]> : tensor<32x2xf32>} : () -> tensor<32x2xf32>
  %1 = "tj.matmul"(%arg0, %0) : (tensor<3x32xf32>, tensor<32x2xf32>) -> tensor<3x2xf32>
  return %1 : tensor<3x2xf32>
}

// -----

// Neither a part of a block nor a variable.
// CHECK-LABEL: @kept(
// CHECK-NOT: tj.dequantize
// CHECK: return
func.func @kept(%arg0: tensor<3x8xf32>, %arg1: tensor<3x32xf32>, %arg2: tensor<32x2xf32>) -> (tensor<3x2xf32>, tensor<3x2xf32>) {
  %0 = "tj.constant"() {value = dense<[[0.000000e+00, 1.000000e+00], [2.000000e+00, 3.000000e+00], [4.000000e+00, 5.000000e+00], [6.000000e+00, 7.000000e+00], [8.000000e+00, 9.000000e+00], [1.000000e+01, 1.100000e+01], [1.200000e+01, 1.300000e+01], [1.400000e+01, 1.500000e+01]]> : tensor<8x2xf32>} : () -> tensor<8x2xf32>
  %1 = "tj.matmul"(%arg0, %0) : (tensor<3x8xf32>, tensor<8x2xf32>) -> tensor<3x2xf32>
  %2 = "tj.matmul"(%arg1, %arg2) : (tensor<3x32xf32>, tensor<32x2xf32>) -> tensor<3x2xf32>
  return %1, %2 : tensor<3x2xf32>, tensor<3x2xf32>
}
