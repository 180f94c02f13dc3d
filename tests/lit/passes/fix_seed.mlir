// RUN: tenjit opt %s --passes fix-seed --seed 18446744073709551615 | FileCheck %s
// RUN: tenjit opt %s --passes fix-seed | FileCheck %s --check-prefix FRESH
// RUN: tenjit opt %s --passes 'fix-seed{seed=-1}' | FileCheck %s
// RUN: tenjit opt %s --passes 'fix-seed{seed=none}' --seed 3 | FileCheck %s --check-prefix FRESH

// CHECK: %[[C:.*]] = "tj.constant"() {value = dense<-1> : tensor<i64>}
// CHECK-NEXT: return %[[C]]
// FRESH: %[[S:.*]] = "tj.seed"
// FRESH-NEXT: return %[[S]]
func.func @seed() -> tensor<i64> {
  %0 = "tj.seed"() {counted = false, symbol = "seed"} : () -> tensor<i64>
  return %0 : tensor<i64>
}
