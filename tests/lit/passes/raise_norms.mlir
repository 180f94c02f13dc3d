// RUN: tenjit opt %s --passes raise-norms | FileCheck %s

// CHECK-LABEL: @rms(
// CHECK-NEXT: "tj.rms_norm"(%arg0) {axes = array<i64: 1>, epsilon = 5.000000e-01 : f64}
// CHECK-NEXT: return
func.func @rms(%arg0: tensor<2x4xf32>) -> tensor<2x4xf32> {
  %0 = "tj.mul"(%arg0, %arg0) : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  %1 = "tj.reduce"(%0) {axes = array<i64: 1>, kind = "sum"} : (tensor<2x4xf32>) -> tensor<2xf32>
  %2 = "tj.constant"() {value = dense<4.0> : tensor<f32>} : () -> tensor<f32>
  %3 = "tj.view"(%1) {index = ["i0"]} : (tensor<2xf32>) -> tensor<2x1xf32>
  %4 = "tj.div"(%3, %2) : (tensor<2x1xf32>, tensor<f32>) -> tensor<2x1xf32>
  %5 = "tj.constant"() {value = dense<5.000000e-01> : tensor<f32>} : () -> tensor<f32>
  %6 = "tj.add"(%4, %5) : (tensor<2x1xf32>, tensor<f32>) -> tensor<2x1xf32>
  %7 = "tj.sqrt"(%6) : (tensor<2x1xf32>) -> tensor<2x1xf32>
  %8 = "tj.view"(%7) {index = ["i0", "0"]} : (tensor<2x1xf32>) -> tensor<2x4xf32>
  %9 = "tj.div"(%arg0, %8) : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  return %9 : tensor<2x4xf32>
}

// -----

// CHECK-LABEL: @layer(
// CHECK-NEXT: "tj.layer_norm"(%arg0) {axes = array<i64: 1>, epsilon = 5.000000e-01 : f64}
// CHECK-NEXT: return
func.func @layer(%arg0: tensor<2x4xf32>) -> tensor<2x4xf32> {
  %0 = "tj.reduce"(%arg0) {axes = array<i64: 1>, kind = "sum"} : (tensor<2x4xf32>) -> tensor<2xf32>
  %1 = "tj.constant"() {value = dense<4.0> : tensor<f32>} : () -> tensor<f32>
  %2 = "tj.view"(%0) {index = ["i0"]} : (tensor<2xf32>) -> tensor<2x1xf32>
  %3 = "tj.div"(%2, %1) : (tensor<2x1xf32>, tensor<f32>) -> tensor<2x1xf32>
  %4 = "tj.view"(%3) {index = ["i0", "0"]} : (tensor<2x1xf32>) -> tensor<2x4xf32>
  %5 = "tj.sub"(%arg0, %4) : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  %6 = "tj.mul"(%5, %5) : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  %7 = "tj.reduce"(%6) {axes = array<i64: 1>, kind = "sum"} : (tensor<2x4xf32>) -> tensor<2xf32>
  %8 = "tj.view"(%7) {index = ["i0"]} : (tensor<2xf32>) -> tensor<2x1xf32>
  %9 = "tj.div"(%8, %1) : (tensor<2x1xf32>, tensor<f32>) -> tensor<2x1xf32>
  %10 = "tj.constant"() {value = dense<5.000000e-01> : tensor<f32>} : () -> tensor<f32>
  %11 = "tj.add"(%9, %10) : (tensor<2x1xf32>, tensor<f32>) -> tensor<2x1xf32>
  %12 = "tj.sqrt"(%11) : (tensor<2x1xf32>) -> tensor<2x1xf32>
  %13 = "tj.view"(%12) {index = ["i0", "0"]} : (tensor<2x1xf32>) -> tensor<2x4xf32>
  %14 = "tj.div"(%5, %13) : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  return %14 : tensor<2x4xf32>
}

// -----

// CHECK-LABEL: @symbolic_row(
// CHECK-NEXT: tj.rms_norm
// CHECK-NEXT: return
func.func @symbolic_row(%arg0: tensor<?xf32, #tj.dims<["n"]>>) -> (tensor<?xf32, #tj.dims<["n"]>>) {
  %0 = "tj.mul"(%arg0, %arg0) : (tensor<?xf32, #tj.dims<["n"]>>, tensor<?xf32, #tj.dims<["n"]>>) -> tensor<?xf32, #tj.dims<["n"]>>
  %1 = "tj.reduce"(%0) {axes = array<i64: 0>, kind = "sum"} : (tensor<?xf32, #tj.dims<["n"]>>) -> tensor<f32>
  %2 = "tj.sizes"() {values = ["n"]} : () -> tensor<1xi64>
  %3 = "tj.view"(%2) {index = ["0"]} : (tensor<1xi64>) -> tensor<i64>
  %4 = "tj.cast"(%3) : (tensor<i64>) -> tensor<f32>
  %5 = "tj.view"(%1) {index = []} : (tensor<f32>) -> tensor<1xf32>
  %6 = "tj.div"(%5, %4) : (tensor<1xf32>, tensor<f32>) -> tensor<1xf32>
  %7 = "tj.constant"() {value = dense<5.000000e-01> : tensor<f32>} : () -> tensor<f32>
  %8 = "tj.add"(%6, %7) : (tensor<1xf32>, tensor<f32>) -> tensor<1xf32>
  %9 = "tj.sqrt"(%8) : (tensor<1xf32>) -> tensor<1xf32>
  %10 = "tj.constant"() {value = dense<1.0> : tensor<f32>} : () -> tensor<f32>
  %11 = "tj.div"(%10, %9) : (tensor<f32>, tensor<1xf32>) -> tensor<1xf32>
  %12 = "tj.view"(%11) {index = ["0"]} : (tensor<1xf32>) -> tensor<?xf32, #tj.dims<["n"]>>
  %13 = "tj.mul"(%arg0, %12) : (tensor<?xf32, #tj.dims<["n"]>>, tensor<?xf32, #tj.dims<["n"]>>) -> tensor<?xf32, #tj.dims<["n"]>>
  return %13 : tensor<?xf32, #tj.dims<["n"]>>
}

// -----

// CHECK-LABEL: @weight_stays_outside(
// CHECK-NEXT: tj.rms_norm
// CHECK-NEXT: tj.mul
func.func @weight_stays_outside(%arg0: tensor<2x4xf32>, %arg1: tensor<2x4xf32>) -> tensor<2x4xf32> {
  %0 = "tj.mul"(%arg0, %arg0) : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  %1 = "tj.reduce"(%0) {axes = array<i64: 1>, kind = "sum"} : (tensor<2x4xf32>) -> tensor<2xf32>
  %2 = "tj.constant"() {value = dense<4.0> : tensor<f32>} : () -> tensor<f32>
  %3 = "tj.view"(%1) {index = ["i0"]} : (tensor<2xf32>) -> tensor<2x1xf32>
  %4 = "tj.div"(%3, %2) : (tensor<2x1xf32>, tensor<f32>) -> tensor<2x1xf32>
  %5 = "tj.constant"() {value = dense<5.000000e-01> : tensor<f32>} : () -> tensor<f32>
  %6 = "tj.add"(%4, %5) : (tensor<2x1xf32>, tensor<f32>) -> tensor<2x1xf32>
  %7 = "tj.sqrt"(%6) : (tensor<2x1xf32>) -> tensor<2x1xf32>
  %8 = "tj.view"(%7) {index = ["i0", "0"]} : (tensor<2x1xf32>) -> tensor<2x4xf32>
  %9 = "tj.div"(%arg0, %8) : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  %10 = "tj.mul"(%9, %arg1) : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  return %10 : tensor<2x4xf32>
}

// -----

// What follows the centring is still an RMSNorm.
// CHECK-LABEL: @mean_has_another_user(
// CHECK: tj.sub
// CHECK-NEXT: tj.rms_norm
func.func @mean_has_another_user(%arg0: tensor<2x4xf32>) -> (tensor<2x1xf32>, tensor<2x4xf32>) {
  %0 = "tj.reduce"(%arg0) {axes = array<i64: 1>, kind = "sum"} : (tensor<2x4xf32>) -> tensor<2xf32>
  %1 = "tj.constant"() {value = dense<4.0> : tensor<f32>} : () -> tensor<f32>
  %2 = "tj.view"(%0) {index = ["i0"]} : (tensor<2xf32>) -> tensor<2x1xf32>
  %3 = "tj.div"(%2, %1) : (tensor<2x1xf32>, tensor<f32>) -> tensor<2x1xf32>
  %4 = "tj.view"(%3) {index = ["i0", "0"]} : (tensor<2x1xf32>) -> tensor<2x4xf32>
  %5 = "tj.sub"(%arg0, %4) : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  %6 = "tj.mul"(%5, %5) : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  %7 = "tj.reduce"(%6) {axes = array<i64: 1>, kind = "sum"} : (tensor<2x4xf32>) -> tensor<2xf32>
  %8 = "tj.view"(%7) {index = ["i0"]} : (tensor<2xf32>) -> tensor<2x1xf32>
  %9 = "tj.div"(%8, %1) : (tensor<2x1xf32>, tensor<f32>) -> tensor<2x1xf32>
  %10 = "tj.constant"() {value = dense<5.000000e-01> : tensor<f32>} : () -> tensor<f32>
  %11 = "tj.add"(%9, %10) : (tensor<2x1xf32>, tensor<f32>) -> tensor<2x1xf32>
  %12 = "tj.sqrt"(%11) : (tensor<2x1xf32>) -> tensor<2x1xf32>
  %13 = "tj.view"(%12) {index = ["i0", "0"]} : (tensor<2x1xf32>) -> tensor<2x4xf32>
  %14 = "tj.div"(%5, %13) : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  return %3, %14 : tensor<2x1xf32>, tensor<2x4xf32>
}

// -----

// CHECK-LABEL: @centred_on_another_axis(
// CHECK: tj.sub
// CHECK-NEXT: tj.rms_norm
func.func @centred_on_another_axis(%arg0: tensor<2x4xf32>) -> tensor<2x4xf32> {
  %0 = "tj.reduce"(%arg0) {axes = array<i64: 0>, kind = "sum"} : (tensor<2x4xf32>) -> tensor<4xf32>
  %1 = "tj.constant"() {value = dense<2.0> : tensor<f32>} : () -> tensor<f32>
  %2 = "tj.view"(%0) {index = ["i1"]} : (tensor<4xf32>) -> tensor<1x4xf32>
  %3 = "tj.div"(%2, %1) : (tensor<1x4xf32>, tensor<f32>) -> tensor<1x4xf32>
  %4 = "tj.view"(%3) {index = ["0", "i1"]} : (tensor<1x4xf32>) -> tensor<2x4xf32>
  %5 = "tj.sub"(%arg0, %4) : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  %6 = "tj.mul"(%5, %5) : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  %7 = "tj.reduce"(%6) {axes = array<i64: 1>, kind = "sum"} : (tensor<2x4xf32>) -> tensor<2xf32>
  %8 = "tj.constant"() {value = dense<4.0> : tensor<f32>} : () -> tensor<f32>
  %9 = "tj.view"(%7) {index = ["i0"]} : (tensor<2xf32>) -> tensor<2x1xf32>
  %10 = "tj.div"(%9, %8) : (tensor<2x1xf32>, tensor<f32>) -> tensor<2x1xf32>
  %11 = "tj.constant"() {value = dense<5.000000e-01> : tensor<f32>} : () -> tensor<f32>
  %12 = "tj.add"(%10, %11) : (tensor<2x1xf32>, tensor<f32>) -> tensor<2x1xf32>
  %13 = "tj.sqrt"(%12) : (tensor<2x1xf32>) -> tensor<2x1xf32>
  %14 = "tj.view"(%13) {index = ["i0", "0"]} : (tensor<2x1xf32>) -> tensor<2x4xf32>
  %15 = "tj.div"(%5, %14) : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  return %15 : tensor<2x4xf32>
}

// -----

// CHECK-LABEL: @sample_variance(
// CHECK-NOT: _norm
func.func @sample_variance(%arg0: tensor<2x4xf32>) -> tensor<2x4xf32> {
  %0 = "tj.reduce"(%arg0) {axes = array<i64: 1>, kind = "sum"} : (tensor<2x4xf32>) -> tensor<2xf32>
  %1 = "tj.constant"() {value = dense<4.0> : tensor<f32>} : () -> tensor<f32>
  %2 = "tj.view"(%0) {index = ["i0"]} : (tensor<2xf32>) -> tensor<2x1xf32>
  %3 = "tj.div"(%2, %1) : (tensor<2x1xf32>, tensor<f32>) -> tensor<2x1xf32>
  %4 = "tj.view"(%3) {index = ["i0", "0"]} : (tensor<2x1xf32>) -> tensor<2x4xf32>
  %5 = "tj.sub"(%arg0, %4) : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  %6 = "tj.mul"(%5, %5) : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  %7 = "tj.reduce"(%6) {axes = array<i64: 1>, kind = "sum"} : (tensor<2x4xf32>) -> tensor<2xf32>
  %8 = "tj.constant"() {value = dense<3.0> : tensor<f32>} : () -> tensor<f32>
  %9 = "tj.view"(%7) {index = ["i0"]} : (tensor<2xf32>) -> tensor<2x1xf32>
  %10 = "tj.div"(%9, %8) : (tensor<2x1xf32>, tensor<f32>) -> tensor<2x1xf32>
  %11 = "tj.constant"() {value = dense<5.000000e-01> : tensor<f32>} : () -> tensor<f32>
  %12 = "tj.add"(%10, %11) : (tensor<2x1xf32>, tensor<f32>) -> tensor<2x1xf32>
  %13 = "tj.sqrt"(%12) : (tensor<2x1xf32>) -> tensor<2x1xf32>
  %14 = "tj.view"(%13) {index = ["i0", "0"]} : (tensor<2x1xf32>) -> tensor<2x4xf32>
  %15 = "tj.div"(%5, %14) : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  return %15 : tensor<2x4xf32>
}

// -----

// CHECK-LABEL: @length_of_another_axis(
// CHECK-NOT: _norm
func.func @length_of_another_axis(%arg0: tensor<?x?xf32, #tj.dims<["m", "n"]>>) -> (tensor<?x?xf32, #tj.dims<["m", "n"]>>) {
  %0 = "tj.mul"(%arg0, %arg0) : (tensor<?x?xf32, #tj.dims<["m", "n"]>>, tensor<?x?xf32, #tj.dims<["m", "n"]>>) -> tensor<?x?xf32, #tj.dims<["m", "n"]>>
  %1 = "tj.reduce"(%0) {axes = array<i64: 1>, kind = "sum"} : (tensor<?x?xf32, #tj.dims<["m", "n"]>>) -> tensor<?xf32, #tj.dims<["m"]>>
  %2 = "tj.sizes"() {values = ["m"]} : () -> tensor<1xi64>
  %3 = "tj.view"(%2) {index = ["0"]} : (tensor<1xi64>) -> tensor<i64>
  %4 = "tj.cast"(%3) : (tensor<i64>) -> tensor<f32>
  %5 = "tj.view"(%1) {index = ["i0"]} : (tensor<?xf32, #tj.dims<["m"]>>) -> tensor<?x1xf32, #tj.dims<["m", "1"]>>
  %6 = "tj.div"(%5, %4) : (tensor<?x1xf32, #tj.dims<["m", "1"]>>, tensor<f32>) -> tensor<?x1xf32, #tj.dims<["m", "1"]>>
  %7 = "tj.constant"() {value = dense<5.000000e-01> : tensor<f32>} : () -> tensor<f32>
  %8 = "tj.add"(%6, %7) : (tensor<?x1xf32, #tj.dims<["m", "1"]>>, tensor<f32>) -> tensor<?x1xf32, #tj.dims<["m", "1"]>>
  %9 = "tj.sqrt"(%8) : (tensor<?x1xf32, #tj.dims<["m", "1"]>>) -> tensor<?x1xf32, #tj.dims<["m", "1"]>>
  %10 = "tj.view"(%9) {index = ["i0", "0"]} : (tensor<?x1xf32, #tj.dims<["m", "1"]>>) -> tensor<?x?xf32, #tj.dims<["m", "n"]>>
  %11 = "tj.div"(%arg0, %10) : (tensor<?x?xf32, #tj.dims<["m", "n"]>>, tensor<?x?xf32, #tj.dims<["m", "n"]>>) -> tensor<?x?xf32, #tj.dims<["m", "n"]>>
  return %11 : tensor<?x?xf32, #tj.dims<["m", "n"]>>
}

// -----

// CHECK-LABEL: @epsilon_outside_the_root(
// CHECK-NOT: _norm
func.func @epsilon_outside_the_root(%arg0: tensor<2x4xf32>) -> tensor<2x4xf32> {
  %0 = "tj.mul"(%arg0, %arg0) : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  %1 = "tj.reduce"(%0) {axes = array<i64: 1>, kind = "sum"} : (tensor<2x4xf32>) -> tensor<2xf32>
  %2 = "tj.constant"() {value = dense<4.0> : tensor<f32>} : () -> tensor<f32>
  %3 = "tj.view"(%1) {index = ["i0"]} : (tensor<2xf32>) -> tensor<2x1xf32>
  %4 = "tj.div"(%3, %2) : (tensor<2x1xf32>, tensor<f32>) -> tensor<2x1xf32>
  %5 = "tj.sqrt"(%4) : (tensor<2x1xf32>) -> tensor<2x1xf32>
  %6 = "tj.constant"() {value = dense<5.000000e-01> : tensor<f32>} : () -> tensor<f32>
  %7 = "tj.add"(%5, %6) : (tensor<2x1xf32>, tensor<f32>) -> tensor<2x1xf32>
  %8 = "tj.view"(%7) {index = ["i0", "0"]} : (tensor<2x1xf32>) -> tensor<2x4xf32>
  %9 = "tj.div"(%arg0, %8) : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  return %9 : tensor<2x4xf32>
}

// -----

// CHECK-LABEL: @squares_of_another(
// CHECK-NOT: _norm
func.func @squares_of_another(%arg0: tensor<2x4xf32>, %arg1: tensor<2x4xf32>) -> tensor<2x4xf32> {
  %0 = "tj.mul"(%arg1, %arg1) : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  %1 = "tj.reduce"(%0) {axes = array<i64: 1>, kind = "sum"} : (tensor<2x4xf32>) -> tensor<2xf32>
  %2 = "tj.constant"() {value = dense<4.0> : tensor<f32>} : () -> tensor<f32>
  %3 = "tj.view"(%1) {index = ["i0"]} : (tensor<2xf32>) -> tensor<2x1xf32>
  %4 = "tj.div"(%3, %2) : (tensor<2x1xf32>, tensor<f32>) -> tensor<2x1xf32>
  %5 = "tj.sqrt"(%4) : (tensor<2x1xf32>) -> tensor<2x1xf32>
  %6 = "tj.view"(%5) {index = ["i0", "0"]} : (tensor<2x1xf32>) -> tensor<2x4xf32>
  %7 = "tj.div"(%arg0, %6) : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  return %7 : tensor<2x4xf32>
}

// -----

// CHECK-LABEL: @second_user(
// CHECK-NOT: _norm
func.func @second_user(%arg0: tensor<2x4xf32>) -> (tensor<2x1xf32>, tensor<2x4xf32>) {
  %0 = "tj.mul"(%arg0, %arg0) : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  %1 = "tj.reduce"(%0) {axes = array<i64: 1>, kind = "sum"} : (tensor<2x4xf32>) -> tensor<2xf32>
  %2 = "tj.constant"() {value = dense<4.0> : tensor<f32>} : () -> tensor<f32>
  %3 = "tj.view"(%1) {index = ["i0"]} : (tensor<2xf32>) -> tensor<2x1xf32>
  %4 = "tj.div"(%3, %2) : (tensor<2x1xf32>, tensor<f32>) -> tensor<2x1xf32>
  %5 = "tj.sqrt"(%4) : (tensor<2x1xf32>) -> tensor<2x1xf32>
  %6 = "tj.view"(%5) {index = ["i0", "0"]} : (tensor<2x1xf32>) -> tensor<2x4xf32>
  %7 = "tj.div"(%arg0, %6) : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  return %5, %7 : tensor<2x1xf32>, tensor<2x4xf32>
}
