// RUN: tenjit opt %s --passes fuse | FileCheck %s
// RUN: tenjit opt %s --passes fuse --device cuda | FileCheck %s --check-prefix GPU
// RUN: tenjit opt %s --passes 'fuse{cast-while-packing=false}' | FileCheck %s --check-prefix GPU
// RUN: tenjit opt %s --passes 'fuse{max-ops=1}' | FileCheck %s --check-prefix ONE

// Views between a producer and its consumer change nothing.
// CHECK-LABEL: @chain_through_views(
// CHECK: scf.execute_region
// CHECK: tj.add
// CHECK: tj.add
// CHECK: tj.add
// CHECK: scf.yield
// CHECK-NOT: scf.execute_region
func.func @chain_through_views(%arg0: tensor<4xf32>, %arg1: tensor<4x3xf32>) -> tensor<4xf32> {
  %0 = "tj.view"(%arg1) {index = ["i0", "0"]} : (tensor<4x3xf32>) -> tensor<4xf32>
  %1 = "tj.add"(%arg0, %0) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  %2 = "tj.view"(%arg1) {index = ["i0", "2"]} : (tensor<4x3xf32>) -> tensor<4xf32>
  %3 = "tj.add"(%1, %2) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  %4 = "tj.view"(%arg1) {index = ["-i0 + 3", "1"]} : (tensor<4x3xf32>) -> tensor<4xf32>
  %5 = "tj.add"(%3, %4) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return %5 : tensor<4xf32>
}

// -----

// Nor does an op of another chain.
// CHECK-LABEL: @unrelated_op_between(
// CHECK: scf.execute_region
// CHECK-NEXT: tj.exp
// CHECK-NEXT: tj.neg
// CHECK-NEXT: scf.yield
// CHECK: scf.execute_region
// CHECK-NEXT: tj.log
// CHECK-NEXT: tj.abs
// CHECK-NOT: scf.execute_region
func.func @unrelated_op_between(%arg0: tensor<4xf32>, %arg1: tensor<5xf32>) -> (tensor<4xf32>, tensor<5xf32>) {
  %0 = "tj.exp"(%arg0) : (tensor<4xf32>) -> tensor<4xf32>
  %1 = "tj.log"(%arg1) : (tensor<5xf32>) -> tensor<5xf32>
  %2 = "tj.neg"(%0) : (tensor<4xf32>) -> tensor<4xf32>
  %3 = "tj.abs"(%1) : (tensor<5xf32>) -> tensor<5xf32>
  return %2, %3 : tensor<4xf32>, tensor<5xf32>
}

// -----

// The kernel stores each product at its transposed place.
// CHECK-LABEL: @epilogue_through_a_transpose(
// CHECK: scf.execute_region
// CHECK: tj.matmul
// CHECK: tj.view
// CHECK: tj.exp
// CHECK: tj.domain = ["2", "4"], tj.stores = [{{\[}}"i1", "i0"]]
// CHECK-NOT: scf.execute_region
func.func @epilogue_through_a_transpose(%arg0: tensor<2x3xf32>, %arg1: tensor<3x4xf32>) -> tensor<4x2xf32> {
  %0 = "tj.matmul"(%arg0, %arg1) : (tensor<2x3xf32>, tensor<3x4xf32>) -> tensor<2x4xf32>
  %1 = "tj.view"(%0) {index = ["i1", "i0"]} : (tensor<2x4xf32>) -> tensor<4x2xf32>
  %2 = "tj.exp"(%1) : (tensor<4x2xf32>) -> tensor<4x2xf32>
  return %2 : tensor<4x2xf32>
}

// -----

// A value that is wanted elsewhere is still stored.
// CHECK-LABEL: @intermediate_is_output(
// CHECK: %[[G:.*]]:2 = scf.execute_region
// CHECK: tj.matmul
// CHECK: tj.exp
// CHECK-NOT: scf.execute_region
// CHECK: return %[[G]]#0, %[[G]]#1
func.func @intermediate_is_output(%arg0: tensor<3x3xf32>) -> (tensor<3x3xf32>, tensor<3x3xf32>) {
  %0 = "tj.matmul"(%arg0, %arg0) : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<3x3xf32>
  %1 = "tj.exp"(%0) : (tensor<3x3xf32>) -> tensor<3x3xf32>
  return %0, %1 : tensor<3x3xf32>, tensor<3x3xf32>
}

// -----

// The add needs the second product, which needs the first.
// CHECK-LABEL: @cycle(
// CHECK: scf.execute_region
// CHECK-NEXT: tj.matmul
// CHECK-NEXT: scf.yield
// CHECK: scf.execute_region
// CHECK-NEXT: tj.matmul
// CHECK-NEXT: tj.add
func.func @cycle(%arg0: tensor<3x3xf32>) -> tensor<3x3xf32> {
  %0 = "tj.matmul"(%arg0, %arg0) : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<3x3xf32>
  %1 = "tj.matmul"(%0, %arg0) : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<3x3xf32>
  %2 = "tj.add"(%0, %1) : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<3x3xf32>
  return %2 : tensor<3x3xf32>
}

// -----

// An epilogue has one product at hand, and m - m.T needs two.
// CHECK-LABEL: @two_elements_of_the_anchor(
// CHECK: tj.matmul
// CHECK-NEXT: scf.yield
// CHECK: scf.execute_region
// CHECK: tj.sub
func.func @two_elements_of_the_anchor(%arg0: tensor<3x3xf32>) -> tensor<3x3xf32> {
  %0 = "tj.matmul"(%arg0, %arg0) : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<3x3xf32>
  %1 = "tj.view"(%0) {index = ["i1", "i0"]} : (tensor<3x3xf32>) -> tensor<3x3xf32>
  %2 = "tj.sub"(%0, %1) : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<3x3xf32>
  return %2 : tensor<3x3xf32>
}

// -----

// CHECK-LABEL: @slice_of_the_anchor(
// CHECK: tj.matmul
// CHECK-NEXT: scf.yield
// CHECK: scf.execute_region
// CHECK: tj.exp
func.func @slice_of_the_anchor(%arg0: tensor<3x3xf32>) -> tensor<2x3xf32> {
  %0 = "tj.matmul"(%arg0, %arg0) : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<3x3xf32>
  %1 = "tj.view"(%0) {index = ["i0 + 1", "i1"]} : (tensor<3x3xf32>) -> tensor<2x3xf32>
  %2 = "tj.exp"(%1) : (tensor<2x3xf32>) -> tensor<2x3xf32>
  return %2 : tensor<2x3xf32>
}

// -----

// The register tile reads its operands from memory.
// CHECK-LABEL: @no_prologue_for_a_matmul(
// CHECK: tj.exp
// CHECK-NEXT: scf.yield
// CHECK: scf.execute_region
// CHECK-NEXT: tj.matmul
func.func @no_prologue_for_a_matmul(%arg0: tensor<3x3xf32>) -> tensor<3x3xf32> {
  %0 = "tj.exp"(%arg0) : (tensor<3x3xf32>) -> tensor<3x3xf32>
  %1 = "tj.matmul"(%0, %arg0) : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<3x3xf32>
  return %1 : tensor<3x3xf32>
}

// -----

// Reductions over the same rows share a kernel with what lies before and between them.
// CHECK-LABEL: @rows(
// CHECK: scf.execute_region
// CHECK: tj.abs
// CHECK: tj.reduce
// CHECK: tj.sub
// CHECK: tj.reduce
// CHECK: tj.div
// CHECK-NOT: scf.execute_region
func.func @rows(%arg0: tensor<?x8xf32, #tj.dims<["n", "8"]>>) -> tensor<?x8xf32, #tj.dims<["n", "8"]>> {
  %0 = "tj.abs"(%arg0) : (tensor<?x8xf32, #tj.dims<["n", "8"]>>) -> tensor<?x8xf32, #tj.dims<["n", "8"]>>
  %1 = "tj.reduce"(%0) {axes = array<i64: 1>, kind = "max"} : (tensor<?x8xf32, #tj.dims<["n", "8"]>>) -> tensor<?xf32, #tj.dims<["n"]>>
  %2 = "tj.view"(%1) {index = ["i0"]} : (tensor<?xf32, #tj.dims<["n"]>>) -> tensor<?x8xf32, #tj.dims<["n", "8"]>>
  %3 = "tj.sub"(%0, %2) : (tensor<?x8xf32, #tj.dims<["n", "8"]>>, tensor<?x8xf32, #tj.dims<["n", "8"]>>) -> tensor<?x8xf32, #tj.dims<["n", "8"]>>
  %4 = "tj.reduce"(%3) {axes = array<i64: 1>, kind = "sum"} : (tensor<?x8xf32, #tj.dims<["n", "8"]>>) -> tensor<?xf32, #tj.dims<["n"]>>
  %5 = "tj.view"(%4) {index = ["i0"]} : (tensor<?xf32, #tj.dims<["n"]>>) -> tensor<?x8xf32, #tj.dims<["n", "8"]>>
  %6 = "tj.div"(%3, %5) : (tensor<?x8xf32, #tj.dims<["n", "8"]>>, tensor<?x8xf32, #tj.dims<["n", "8"]>>) -> tensor<?x8xf32, #tj.dims<["n", "8"]>>
  return %6 : tensor<?x8xf32, #tj.dims<["n", "8"]>>
}

// -----

// CHECK-LABEL: @other_axes(
// CHECK: scf.execute_region
// CHECK: tj.reduce
// CHECK: tj.sub
// CHECK: scf.execute_region
// CHECK-NEXT: tj.reduce
func.func @other_axes(%arg0: tensor<8x8xf32>) -> tensor<8xf32> {
  %0 = "tj.reduce"(%arg0) {axes = array<i64: 1>, kind = "max"} : (tensor<8x8xf32>) -> tensor<8xf32>
  %1 = "tj.view"(%0) {index = ["i0"]} : (tensor<8xf32>) -> tensor<8x8xf32>
  %2 = "tj.sub"(%arg0, %1) : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
  %3 = "tj.reduce"(%2) {axes = array<i64: 0>, kind = "sum"} : (tensor<8x8xf32>) -> tensor<8xf32>
  return %3 : tensor<8xf32>
}

// -----

// Row sums spread down the columns belong to other rows.
// CHECK-LABEL: @sum_broadcast_the_wrong_way(
// CHECK: tj.reduce
// CHECK-NEXT: scf.yield
// CHECK: scf.execute_region
// CHECK: tj.sub
func.func @sum_broadcast_the_wrong_way(%arg0: tensor<8x8xf32>) -> tensor<8x8xf32> {
  %0 = "tj.reduce"(%arg0) {axes = array<i64: 1>, kind = "sum"} : (tensor<8x8xf32>) -> tensor<8xf32>
  %1 = "tj.view"(%0) {index = ["i1"]} : (tensor<8xf32>) -> tensor<8x8xf32>
  %2 = "tj.sub"(%arg0, %1) : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
  return %2 : tensor<8x8xf32>
}

// -----

// Fused, each exp would be computed again for every row.
// CHECK-LABEL: @costly_broadcast(
// CHECK: tj.exp
// CHECK-NEXT: scf.yield
// CHECK: scf.execute_region
// CHECK: tj.add
func.func @costly_broadcast(%arg0: tensor<4x8xf32>, %arg1: tensor<8xf32>) -> tensor<4x8xf32> {
  %0 = "tj.exp"(%arg1) : (tensor<8xf32>) -> tensor<8xf32>
  %1 = "tj.view"(%0) {index = ["i1"]} : (tensor<8xf32>) -> tensor<4x8xf32>
  %2 = "tj.add"(%arg0, %1) : (tensor<4x8xf32>, tensor<4x8xf32>) -> tensor<4x8xf32>
  return %2 : tensor<4x8xf32>
}

// -----

// CHECK-LABEL: @cheap_broadcast(
// CHECK: scf.execute_region
// CHECK: tj.neg
// CHECK: tj.add
// CHECK-NOT: scf.execute_region
// ONE-LABEL: @cheap_broadcast(
// ONE-NEXT: scf.execute_region
// ONE-NEXT: tj.neg
// ONE-NEXT: scf.yield
func.func @cheap_broadcast(%arg0: tensor<4x8xf32>, %arg1: tensor<8xf32>) -> tensor<4x8xf32> {
  %0 = "tj.neg"(%arg1) : (tensor<8xf32>) -> tensor<8xf32>
  %1 = "tj.view"(%0) {index = ["i1"]} : (tensor<8xf32>) -> tensor<4x8xf32>
  %2 = "tj.add"(%arg0, %1) : (tensor<4x8xf32>, tensor<4x8xf32>) -> tensor<4x8xf32>
  return %2 : tensor<4x8xf32>
}

// -----

// CHECK-LABEL: @loops_that_share_a_value(
// CHECK: :2 = scf.execute_region
// CHECK-NEXT: tj.exp
// CHECK-NEXT: tj.neg
// CHECK-NEXT: tj.abs
// CHECK-NOT: scf.execute_region
func.func @loops_that_share_a_value(%arg0: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {
  %0 = "tj.exp"(%arg0) : (tensor<4xf32>) -> tensor<4xf32>
  %1 = "tj.neg"(%0) : (tensor<4xf32>) -> tensor<4xf32>
  %2 = "tj.abs"(%0) : (tensor<4xf32>) -> tensor<4xf32>
  return %1, %2 : tensor<4xf32>, tensor<4xf32>
}

// -----

// Indices are computed in the kernel, and the table is read from memory.
// CHECK-LABEL: @gather(
// CHECK: tj.exp
// CHECK-NEXT: scf.yield
// CHECK: scf.execute_region
// CHECK-NEXT: tj.check_index
// CHECK-NEXT: tj.gather
// CHECK-NEXT: tj.neg
// CHECK-NOT: scf.execute_region
func.func @gather(%arg0: tensor<4x8xf32>, %arg1: tensor<2xi64>) -> tensor<2x8xf32> {
  %0 = "tj.exp"(%arg0) : (tensor<4x8xf32>) -> tensor<4x8xf32>
  %1 = "tj.check_index"(%arg1) {extent = "4"} : (tensor<2xi64>) -> tensor<2xi64>
  %2 = "tj.gather"(%0, %1) {axis = 0 : i64} : (tensor<4x8xf32>, tensor<2xi64>) -> tensor<2x8xf32>
  %3 = "tj.neg"(%2) : (tensor<2x8xf32>) -> tensor<2x8xf32>
  return %3 : tensor<2x8xf32>
}

// -----

// The parts are computed straight into their places.
// CHECK-LABEL: @concat(
// CHECK: scf.execute_region
// CHECK: tj.exp
// CHECK: tj.neg
// CHECK: tj.concat
// CHECK: tj.concat
// CHECK-NOT: scf.execute_region
func.func @concat(%arg0: tensor<4xf32>) -> tensor<12xf32> {
  %0 = "tj.exp"(%arg0) : (tensor<4xf32>) -> tensor<4xf32>
  %1 = "tj.neg"(%arg0) : (tensor<4xf32>) -> tensor<4xf32>
  %2 = "tj.concat"(%arg0, %1) {axis = 0 : i64} : (tensor<4xf32>, tensor<4xf32>) -> tensor<8xf32>
  %3 = "tj.concat"(%0, %2) {axis = 0 : i64} : (tensor<4xf32>, tensor<8xf32>) -> tensor<12xf32>
  return %3 : tensor<12xf32>
}

// -----

// No element of a scatter is final before its last update.
// CHECK-LABEL: @scatter(
// CHECK: tj.scatter
// CHECK-NEXT: scf.yield
// CHECK: tj.exp
func.func @scatter(%x: tensor<4x2xf32>, %i: tensor<3xi64>, %u: tensor<3x2xf32>) -> tensor<4x2xf32> {
  %0 = "tj.scatter"(%x, %i, %u) {distinct = false, kind = "sum"} : (tensor<4x2xf32>, tensor<3xi64>, tensor<3x2xf32>) -> tensor<4x2xf32>
  %1 = "tj.exp"(%0) : (tensor<4x2xf32>) -> tensor<4x2xf32>
  return %1 : tensor<4x2xf32>
}

// -----

// A large transpose has a loop of its own, as an epilogue would store it element by element.
// CHECK-LABEL: @large_transpose(
// CHECK: tj.matmul
// CHECK: scf.execute_region
// CHECK: tj.copy
func.func @large_transpose(%a: tensor<100x8xf32>, %b: tensor<8x200xf32>) -> tensor<200x100xf32> {
  %0 = "tj.matmul"(%a, %b) : (tensor<100x8xf32>, tensor<8x200xf32>) -> tensor<100x200xf32>
  %1 = "tj.view"(%0) {index = ["i1", "i0"]} : (tensor<100x200xf32>) -> tensor<200x100xf32>
  %2 = "tj.copy"(%1) : (tensor<200x100xf32>) -> tensor<200x100xf32>
  return %2 : tensor<200x100xf32>
}

// -----

// CHECK-LABEL: @narrow_transpose(
// CHECK: tj.matmul
// CHECK-NOT: scf.execute_region
// CHECK: tj.copy
func.func @narrow_transpose(%a: tensor<100x8xf32>, %b: tensor<8x10xf32>) -> tensor<10x100xf32> {
  %0 = "tj.matmul"(%a, %b) : (tensor<100x8xf32>, tensor<8x10xf32>) -> tensor<100x10xf32>
  %1 = "tj.view"(%0) {index = ["i1", "i0"]} : (tensor<100x10xf32>) -> tensor<10x100xf32>
  %2 = "tj.copy"(%1) : (tensor<10x100xf32>) -> tensor<10x100xf32>
  return %2 : tensor<10x100xf32>
}

// -----

// The right operand is cast as it is packed. The left one is read in place.
// CHECK-LABEL: @cast_weights(
// CHECK: scf.execute_region
// CHECK-NEXT: "tj.cast"(%arg0)
// CHECK-NEXT: scf.yield
// CHECK: scf.execute_region
// CHECK-NEXT: "tj.cast"(%arg1)
// CHECK-NEXT: tj.matmul
// A GPU packs nothing, so there each cast is a kernel.
// GPU-LABEL: @cast_weights(
// GPU: "tj.cast"(%arg1)
// GPU-NEXT: scf.yield
func.func @cast_weights(%x: tensor<4x4xbf16>, %w: tensor<4x4xbf16>) -> tensor<4x4xf32> {
  %0 = "tj.cast"(%x) : (tensor<4x4xbf16>) -> tensor<4x4xf32>
  %1 = "tj.cast"(%w) : (tensor<4x4xbf16>) -> tensor<4x4xf32>
  %2 = "tj.matmul"(%0, %1) : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  return %2 : tensor<4x4xf32>
}

// -----

// CHECK-LABEL: @cast_of_both_operands(
// CHECK: tj.cast
// CHECK-NEXT: scf.yield
func.func @cast_of_both_operands(%x: tensor<4x4xbf16>) -> tensor<4x4xf32> {
  %0 = "tj.cast"(%x) : (tensor<4x4xbf16>) -> tensor<4x4xf32>
  %1 = "tj.matmul"(%0, %0) : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  return %1 : tensor<4x4xf32>
}

// -----

// BatchNorm's factor and shift are computed once for each channel, in one loop.
// CHECK-LABEL: @live_statistics(
// CHECK: scf.execute_region
// CHECK-NEXT: tj.sqrt
// CHECK-NEXT: tj.sub
// CHECK-NEXT: scf.yield
// CHECK: scf.execute_region
// CHECK-NEXT: tj.matmul
func.func @live_statistics(%x: tensor<99x8xf32>, %w: tensor<8x8xf32>, %v: tensor<8xf32>) -> tensor<99x8xf32> {
  %0 = "tj.matmul"(%x, %w) : (tensor<99x8xf32>, tensor<8x8xf32>) -> tensor<99x8xf32>
  %factor = "tj.sqrt"(%v) : (tensor<8xf32>) -> tensor<8xf32>
  %shift = "tj.sub"(%v, %factor) : (tensor<8xf32>, tensor<8xf32>) -> tensor<8xf32>
  %1 = "tj.view"(%factor) {index = ["i1"]} : (tensor<8xf32>) -> tensor<99x8xf32>
  %2 = "tj.view"(%shift) {index = ["i1"]} : (tensor<8xf32>) -> tensor<99x8xf32>
  %3 = "tj.mul"(%0, %1) : (tensor<99x8xf32>, tensor<99x8xf32>) -> tensor<99x8xf32>
  %4 = "tj.add"(%3, %2) : (tensor<99x8xf32>, tensor<99x8xf32>) -> tensor<99x8xf32>
  return %4 : tensor<99x8xf32>
}

// -----

// The two sums of a norm's gradient share a kernel, though neither reads the other.
// CHECK-LABEL: @weighted_sum(
// CHECK: scf.execute_region
// CHECK-NOT: scf.execute_region
// CHECK: return
func.func @weighted_sum(%x: tensor<8x64xf32>, %y: tensor<8x64xf32>) -> (tensor<8xf32>, tensor<8xf32>) {
  %g = "tj.neg"(%x) : (tensor<8x64xf32>) -> tensor<8x64xf32>
  %a = "tj.reduce"(%g) {axes = array<i64: 1>, kind = "sum"} : (tensor<8x64xf32>) -> tensor<8xf32>
  %p = "tj.mul"(%g, %y) : (tensor<8x64xf32>, tensor<8x64xf32>) -> tensor<8x64xf32>
  %b = "tj.reduce"(%p) {axes = array<i64: 1>, kind = "sum"} : (tensor<8x64xf32>) -> tensor<8xf32>
  return %a, %b : tensor<8xf32>, tensor<8xf32>
}
