module @downsample {
  util.global private @__auto.down_blocks.0.downsamplers.0.conv.weight = #flow.parameter.named<"unet"::"down_blocks.0.downsamplers.0.conv.weight"> : tensor<320x320x3x3xf16>
  util.global private @__auto.down_blocks.0.downsamplers.0.conv.bias = #flow.parameter.named<"unet"::"down_blocks.0.downsamplers.0.conv.bias"> : tensor<320xf16>
  func.func @main(%arg0: !torch.vtensor<[2,320,16,16],f16>) -> !torch.vtensor<[2,320,8,8],f16> attributes {torch.assume_strict_symbolic_shapes} {
    %__auto.down_blocks.0.downsamplers.0.conv.weight = util.global.load @__auto.down_blocks.0.downsamplers.0.conv.weight : tensor<320x320x3x3xf16>
    %0 = torch_c.from_builtin_tensor %__auto.down_blocks.0.downsamplers.0.conv.weight : tensor<320x320x3x3xf16> -> !torch.vtensor<[320,320,3,3],f16>
    %__auto.down_blocks.0.downsamplers.0.conv.bias = util.global.load @__auto.down_blocks.0.downsamplers.0.conv.bias : tensor<320xf16>
    %1 = torch_c.from_builtin_tensor %__auto.down_blocks.0.downsamplers.0.conv.bias : tensor<320xf16> -> !torch.vtensor<[320],f16>
    %int2 = torch.constant.int 2
    %2 = torch.prim.ListConstruct %int2, %int2 : (!torch.int, !torch.int) -> !torch.list<int>
    %int1 = torch.constant.int 1
    %3 = torch.prim.ListConstruct %int1, %int1 : (!torch.int, !torch.int) -> !torch.list<int>
    %4 = torch.aten.conv2d %arg0, %0, %1, %2, %3, %3, %int1 : !torch.vtensor<[2,320,16,16],f16>, !torch.vtensor<[320,320,3,3],f16>, !torch.vtensor<[320],f16>, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.int -> !torch.vtensor<[2,320,8,8],f16>
    return %4 : !torch.vtensor<[2,320,8,8],f16>
  }
}
