module @group_norm {
  util.global private @__auto.conv_norm_out.weight = #flow.parameter.named<"unet"::"conv_norm_out.weight"> : tensor<320xf16>
  util.global private @__auto.conv_norm_out.bias = #flow.parameter.named<"unet"::"conv_norm_out.bias"> : tensor<320xf16>
  func.func @main(%arg0: !torch.vtensor<[2,320,16,16],f16>) -> !torch.vtensor<[2,320,16,16],f16> attributes {torch.assume_strict_symbolic_shapes} {
    %int2 = torch.constant.int 2
    %int32 = torch.constant.int 32
    %int-1 = torch.constant.int -1
    %0 = torch.prim.ListConstruct %int2, %int32, %int-1 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
    %1 = torch.aten.view %arg0, %0 : !torch.vtensor<[2,320,16,16],f16>, !torch.list<int> -> !torch.vtensor<[2,32,2560],f16>
    %int6 = torch.constant.int 6
    %2 = torch.prims.convert_element_type %1, %int6 : !torch.vtensor<[2,32,2560],f16>, !torch.int -> !torch.vtensor<[2,32,2560],f32>
    %3 = torch.prim.ListConstruct %int-1 : (!torch.int) -> !torch.list<int>
    %true = torch.constant.bool true
    %none = torch.constant.none
    %4 = torch.aten.mean.dim %2, %3, %true, %none : !torch.vtensor<[2,32,2560],f32>, !torch.list<int>, !torch.bool, !torch.none -> !torch.vtensor<[2,32,1],f32>
    %int1 = torch.constant.int 1
    %5 = torch.aten.sub.Tensor %2, %4, %int1 : !torch.vtensor<[2,32,2560],f32>, !torch.vtensor<[2,32,1],f32>, !torch.int -> !torch.vtensor<[2,32,2560],f32>
    %6 = torch.aten.mul.Tensor %5, %5 : !torch.vtensor<[2,32,2560],f32>, !torch.vtensor<[2,32,2560],f32> -> !torch.vtensor<[2,32,2560],f32>
    %7 = torch.aten.mean.dim %6, %3, %true, %none : !torch.vtensor<[2,32,2560],f32>, !torch.list<int>, !torch.bool, !torch.none -> !torch.vtensor<[2,32,1],f32>
    %float1.000000e-05 = torch.constant.float 1.000000e-05
    %8 = torch.aten.add.Scalar %7, %float1.000000e-05, %int1 : !torch.vtensor<[2,32,1],f32>, !torch.float, !torch.int -> !torch.vtensor<[2,32,1],f32>
    %9 = torch.aten.rsqrt %8 : !torch.vtensor<[2,32,1],f32> -> !torch.vtensor<[2,32,1],f32>
    %10 = torch.aten.mul.Tensor %5, %9 : !torch.vtensor<[2,32,2560],f32>, !torch.vtensor<[2,32,1],f32> -> !torch.vtensor<[2,32,2560],f32>
    %int320 = torch.constant.int 320
    %int16 = torch.constant.int 16
    %11 = torch.prim.ListConstruct %int2, %int320, %int16, %int16 : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
    %12 = torch.aten.view %10, %11 : !torch.vtensor<[2,32,2560],f32>, !torch.list<int> -> !torch.vtensor<[2,320,16,16],f32>
    %__auto.conv_norm_out.weight = util.global.load @__auto.conv_norm_out.weight : tensor<320xf16>
    %13 = torch_c.from_builtin_tensor %__auto.conv_norm_out.weight : tensor<320xf16> -> !torch.vtensor<[320],f16>
    %14 = torch.prims.convert_element_type %13, %int6 : !torch.vtensor<[320],f16>, !torch.int -> !torch.vtensor<[320],f32>
    %15 = torch.prim.ListConstruct %int320, %int1, %int1 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
    %16 = torch.aten.view %14, %15 : !torch.vtensor<[320],f32>, !torch.list<int> -> !torch.vtensor<[320,1,1],f32>
    %17 = torch.aten.mul.Tensor %12, %16 : !torch.vtensor<[2,320,16,16],f32>, !torch.vtensor<[320,1,1],f32> -> !torch.vtensor<[2,320,16,16],f32>
    %__auto.conv_norm_out.bias = util.global.load @__auto.conv_norm_out.bias : tensor<320xf16>
    %18 = torch_c.from_builtin_tensor %__auto.conv_norm_out.bias : tensor<320xf16> -> !torch.vtensor<[320],f16>
    %19 = torch.prims.convert_element_type %18, %int6 : !torch.vtensor<[320],f16>, !torch.int -> !torch.vtensor<[320],f32>
    %20 = torch.aten.view %19, %15 : !torch.vtensor<[320],f32>, !torch.list<int> -> !torch.vtensor<[320,1,1],f32>
    %21 = torch.aten.add.Tensor %17, %20, %int1 : !torch.vtensor<[2,320,16,16],f32>, !torch.vtensor<[320,1,1],f32>, !torch.int -> !torch.vtensor<[2,320,16,16],f32>
    %int5 = torch.constant.int 5
    %22 = torch.prims.convert_element_type %21, %int5 : !torch.vtensor<[2,320,16,16],f32>, !torch.int -> !torch.vtensor<[2,320,16,16],f16>
    return %22 : !torch.vtensor<[2,320,16,16],f16>
  }
}
