module @group_norm_fused {
  util.global private @__auto.conv_norm_out.weight = #flow.parameter.named<"unet"::"conv_norm_out.weight"> : tensor<320xf16>
  util.global private @__auto.conv_norm_out.bias = #flow.parameter.named<"unet"::"conv_norm_out.bias"> : tensor<320xf16>
  func.func @main(%arg0: !torch.vtensor<[2,320,16,16],f16>) -> !torch.vtensor<[2,320,16,16],f16> attributes {torch.assume_strict_symbolic_shapes} {
    %int32 = torch.constant.int 32
    %__auto.conv_norm_out.weight = util.global.load @__auto.conv_norm_out.weight : tensor<320xf16>
    %0 = torch_c.from_builtin_tensor %__auto.conv_norm_out.weight : tensor<320xf16> -> !torch.vtensor<[320],f16>
    %__auto.conv_norm_out.bias = util.global.load @__auto.conv_norm_out.bias : tensor<320xf16>
    %1 = torch_c.from_builtin_tensor %__auto.conv_norm_out.bias : tensor<320xf16> -> !torch.vtensor<[320],f16>
    %float1.000000e-05 = torch.constant.float 1.000000e-05
    %false = torch.constant.bool false
    %2 = torch.aten.group_norm %arg0, %int32, %0, %1, %float1.000000e-05, %false : !torch.vtensor<[2,320,16,16],f16>, !torch.int, !torch.vtensor<[320],f16>, !torch.vtensor<[320],f16>, !torch.float, !torch.bool -> !torch.vtensor<[2,320,16,16],f16>
    return %2 : !torch.vtensor<[2,320,16,16],f16>
  }
}
