// RUN: tenjit opt %s --passes lower --target x86-64-v3 | FileCheck %s

// One kernel packs A in whole vectors, and the microkernel reads those at a stride. K is long, so it
// is split, and a second phase adds the parts.
// CHECK-LABEL: @matmul_0(
// CHECK-NOT: shuffle
// CHECK: llvm.call @microkernel_16_float32_stride_8_
// CHECK-NOT: %out0_ptr
// CHECK-LABEL: @matmul_0_next(
// CHECK: arith.addf {{.*}} : vector<8xf32>
// CHECK: llvm.store {{.*}}, %out0_ptr
func.func @weight_gradient(%g: tensor<4096x48xf32>, %x: tensor<4096x16xf32>) -> tensor<48x16xf32> {
  %t = "tj.view"(%g) {index = ["i1", "i0"]} : (tensor<4096x48xf32>) -> tensor<48x4096xf32>
  %y = "tj.matmul"(%t, %x) : (tensor<48x4096xf32>, tensor<4096x16xf32>) -> tensor<48x16xf32>
  return %y : tensor<48x16xf32>
}
