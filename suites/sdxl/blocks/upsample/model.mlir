module @upsample {
  util.global private @__auto.up_blocks.1.upsamplers.0.conv.weight = #flow.parameter.named<"unet"::"up_blocks.1.upsamplers.0.conv.weight"> : tensor<640x640x3x3xf16>
  util.global private @__auto.up_blocks.1.upsamplers.0.conv.bias = #flow.parameter.named<"unet"::"up_blocks.1.upsamplers.0.conv.bias"> : tensor<640xf16>
  func.func @main(%arg0: !torch.vtensor<[2,640,4,4],f16>) -> !torch.vtensor<[2,640,8,8],f16> attributes {torch.assume_strict_symbolic_shapes} {
    %none = torch.constant.none
    %float2.000000e00 = torch.constant.float 2.000000e+00
    %0 = torch.prim.ListConstruct %float2.000000e00, %float2.000000e00 : (!torch.float, !torch.float) -> !torch.list<float>
    %1 = torch.aten.upsample_nearest2d.vec %arg0, %none, %0 : !torch.vtensor<[2,640,4,4],f16>, !torch.none, !torch.list<float> -> !torch.vtensor<[2,640,8,8],f16>
    %__auto.up_blocks.1.upsamplers.0.conv.weight = util.global.load @__auto.up_blocks.1.upsamplers.0.conv.weight : tensor<640x640x3x3xf16>
    %2 = torch_c.from_builtin_tensor %__auto.up_blocks.1.upsamplers.0.conv.weight : tensor<640x640x3x3xf16> -> !torch.vtensor<[640,640,3,3],f16>
    %__auto.up_blocks.1.upsamplers.0.conv.bias = util.global.load @__auto.up_blocks.1.upsamplers.0.conv.bias : tensor<640xf16>
    %3 = torch_c.from_builtin_tensor %__auto.up_blocks.1.upsamplers.0.conv.bias : tensor<640xf16> -> !torch.vtensor<[640],f16>
    %int1 = torch.constant.int 1
    %4 = torch.prim.ListConstruct %int1, %int1 : (!torch.int, !torch.int) -> !torch.list<int>
    %5 = torch.aten.conv2d %1, %2, %3, %4, %4, %4, %int1 : !torch.vtensor<[2,640,8,8],f16>, !torch.vtensor<[640,640,3,3],f16>, !torch.vtensor<[640],f16>, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.int -> !torch.vtensor<[2,640,8,8],f16>
    return %5 : !torch.vtensor<[2,640,8,8],f16>
  }
}
