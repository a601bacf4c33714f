module @self_attention {
  util.global private @__auto.down_blocks.1.attentions.0.transformer_blocks.0.attn1.to_q.weight = #flow.parameter.named<"unet"::"down_blocks.1.attentions.0.transformer_blocks.0.attn1.to_q.weight"> : tensor<640x640xf16>
  util.global private @__auto.down_blocks.1.attentions.0.transformer_blocks.0.attn1.to_k.weight = #flow.parameter.named<"unet"::"down_blocks.1.attentions.0.transformer_blocks.0.attn1.to_k.weight"> : tensor<640x640xf16>
  util.global private @__auto.down_blocks.1.attentions.0.transformer_blocks.0.attn1.to_v.weight = #flow.parameter.named<"unet"::"down_blocks.1.attentions.0.transformer_blocks.0.attn1.to_v.weight"> : tensor<640x640xf16>
  util.global private @__auto.down_blocks.1.attentions.0.transformer_blocks.0.attn1.to_out.0.weight = #flow.parameter.named<"unet"::"down_blocks.1.attentions.0.transformer_blocks.0.attn1.to_out.0.weight"> : tensor<640x640xf16>
  util.global private @__auto.down_blocks.1.attentions.0.transformer_blocks.0.attn1.to_out.0.bias = #flow.parameter.named<"unet"::"down_blocks.1.attentions.0.transformer_blocks.0.attn1.to_out.0.bias"> : tensor<640xf16>
  func.func @main(%arg0: !torch.vtensor<[2,128,640],f16>) -> !torch.vtensor<[2,128,640],f16> attributes {torch.assume_strict_symbolic_shapes} {
    %__auto.down_blocks.1.attentions.0.transformer_blocks.0.attn1.to_q.weight = util.global.load @__auto.down_blocks.1.attentions.0.transformer_blocks.0.attn1.to_q.weight : tensor<640x640xf16>
    %0 = torch_c.from_builtin_tensor %__auto.down_blocks.1.attentions.0.transformer_blocks.0.attn1.to_q.weight : tensor<640x640xf16> -> !torch.vtensor<[640,640],f16>
    %none = torch.constant.none
    %1 = torch.aten.linear %arg0, %0, %none : !torch.vtensor<[2,128,640],f16>, !torch.vtensor<[640,640],f16>, !torch.none -> !torch.vtensor<[2,128,640],f16>
    %__auto.down_blocks.1.attentions.0.transformer_blocks.0.attn1.to_k.weight = util.global.load @__auto.down_blocks.1.attentions.0.transformer_blocks.0.attn1.to_k.weight : tensor<640x640xf16>
    %2 = torch_c.from_builtin_tensor %__auto.down_blocks.1.attentions.0.transformer_blocks.0.attn1.to_k.weight : tensor<640x640xf16> -> !torch.vtensor<[640,640],f16>
    %3 = torch.aten.linear %arg0, %2, %none : !torch.vtensor<[2,128,640],f16>, !torch.vtensor<[640,640],f16>, !torch.none -> !torch.vtensor<[2,128,640],f16>
    %__auto.down_blocks.1.attentions.0.transformer_blocks.0.attn1.to_v.weight = util.global.load @__auto.down_blocks.1.attentions.0.transformer_blocks.0.attn1.to_v.weight : tensor<640x640xf16>
    %4 = torch_c.from_builtin_tensor %__auto.down_blocks.1.attentions.0.transformer_blocks.0.attn1.to_v.weight : tensor<640x640xf16> -> !torch.vtensor<[640,640],f16>
    %5 = torch.aten.linear %arg0, %4, %none : !torch.vtensor<[2,128,640],f16>, !torch.vtensor<[640,640],f16>, !torch.none -> !torch.vtensor<[2,128,640],f16>
    %int2 = torch.constant.int 2
    %int-1 = torch.constant.int -1
    %int10 = torch.constant.int 10
    %int64 = torch.constant.int 64
    %6 = torch.prim.ListConstruct %int2, %int-1, %int10, %int64 : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
    %7 = torch.aten.view %1, %6 : !torch.vtensor<[2,128,640],f16>, !torch.list<int> -> !torch.vtensor<[2,128,10,64],f16>
    %int1 = torch.constant.int 1
    %8 = torch.aten.transpose.int %7, %int1, %int2 : !torch.vtensor<[2,128,10,64],f16>, !torch.int, !torch.int -> !torch.vtensor<[2,10,128,64],f16>
    %9 = torch.aten.view %3, %6 : !torch.vtensor<[2,128,640],f16>, !torch.list<int> -> !torch.vtensor<[2,128,10,64],f16>
    %10 = torch.aten.transpose.int %9, %int1, %int2 : !torch.vtensor<[2,128,10,64],f16>, !torch.int, !torch.int -> !torch.vtensor<[2,10,128,64],f16>
    %11 = torch.aten.view %5, %6 : !torch.vtensor<[2,128,640],f16>, !torch.list<int> -> !torch.vtensor<[2,128,10,64],f16>
    %12 = torch.aten.transpose.int %11, %int1, %int2 : !torch.vtensor<[2,128,10,64],f16>, !torch.int, !torch.int -> !torch.vtensor<[2,10,128,64],f16>
    %float0.000000e00 = torch.constant.float 0.000000e+00
    %false = torch.constant.bool false
    %13 = torch.aten.scaled_dot_product_attention %8, %10, %12, %none, %float0.000000e00, %false, %none, %false : !torch.vtensor<[2,10,128,64],f16>, !torch.vtensor<[2,10,128,64],f16>, !torch.vtensor<[2,10,128,64],f16>, !torch.none, !torch.float, !torch.bool, !torch.none, !torch.bool -> !torch.vtensor<[2,10,128,64],f16>
    %14 = torch.aten.transpose.int %13, %int1, %int2 : !torch.vtensor<[2,10,128,64],f16>, !torch.int, !torch.int -> !torch.vtensor<[2,128,10,64],f16>
    %int640 = torch.constant.int 640
    %15 = torch.prim.ListConstruct %int2, %int-1, %int640 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
    %16 = torch.aten.view %14, %15 : !torch.vtensor<[2,128,10,64],f16>, !torch.list<int> -> !torch.vtensor<[2,128,640],f16>
    %int5 = torch.constant.int 5
    %cpu = torch.constant.device "cpu"
    %int0 = torch.constant.int 0
    torch.aten._assert_tensor_metadata %16, %none, %none, %int5, %cpu, %int0 : !torch.vtensor<[2,128,640],f16>, !torch.none, !torch.none, !torch.int, !torch.Device, !torch.int
    %__auto.down_blocks.1.attentions.0.transformer_blocks.0.attn1.to_out.0.weight = util.global.load @__auto.down_blocks.1.attentions.0.transformer_blocks.0.attn1.to_out.0.weight : tensor<640x640xf16>
    %17 = torch_c.from_builtin_tensor %__auto.down_blocks.1.attentions.0.transformer_blocks.0.attn1.to_out.0.weight : tensor<640x640xf16> -> !torch.vtensor<[640,640],f16>
    %__auto.down_blocks.1.attentions.0.transformer_blocks.0.attn1.to_out.0.bias = util.global.load @__auto.down_blocks.1.attentions.0.transformer_blocks.0.attn1.to_out.0.bias : tensor<640xf16>
    %18 = torch_c.from_builtin_tensor %__auto.down_blocks.1.attentions.0.transformer_blocks.0.attn1.to_out.0.bias : tensor<640xf16> -> !torch.vtensor<[640],f16>
    %19 = torch.aten.linear %16, %17, %18 : !torch.vtensor<[2,128,640],f16>, !torch.vtensor<[640,640],f16>, !torch.vtensor<[640],f16> -> !torch.vtensor<[2,128,640],f16>
    %20 = torch.aten.clone %19, %none : !torch.vtensor<[2,128,640],f16>, !torch.none -> !torch.vtensor<[2,128,640],f16>
    %float1.000000e00 = torch.constant.float 1.000000e+00
    %21 = torch.aten.div.Scalar %20, %float1.000000e00 : !torch.vtensor<[2,128,640],f16>, !torch.float -> !torch.vtensor<[2,128,640],f16>
    return %21 : !torch.vtensor<[2,128,640],f16>
  }
}
