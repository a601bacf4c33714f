module @cross_attention {
  util.global private @__auto.mid_block.attentions.0.transformer_blocks.0.attn2.to_q.weight = #flow.parameter.named<"unet"::"mid_block.attentions.0.transformer_blocks.0.attn2.to_q.weight"> : tensor<1280x1280xf16>
  util.global private @__auto.mid_block.attentions.0.transformer_blocks.0.attn2.to_k.weight = #flow.parameter.named<"unet"::"mid_block.attentions.0.transformer_blocks.0.attn2.to_k.weight"> : tensor<1280x2048xf16>
  util.global private @__auto.mid_block.attentions.0.transformer_blocks.0.attn2.to_v.weight = #flow.parameter.named<"unet"::"mid_block.attentions.0.transformer_blocks.0.attn2.to_v.weight"> : tensor<1280x2048xf16>
  util.global private @__auto.mid_block.attentions.0.transformer_blocks.0.attn2.to_out.0.weight = #flow.parameter.named<"unet"::"mid_block.attentions.0.transformer_blocks.0.attn2.to_out.0.weight"> : tensor<1280x1280xf16>
  util.global private @__auto.mid_block.attentions.0.transformer_blocks.0.attn2.to_out.0.bias = #flow.parameter.named<"unet"::"mid_block.attentions.0.transformer_blocks.0.attn2.to_out.0.bias"> : tensor<1280xf16>
  func.func @main(%arg0: !torch.vtensor<[2,32,1280],f16>, %arg1: !torch.vtensor<[2,77,2048],f16>) -> !torch.vtensor<[2,32,1280],f16> attributes {torch.assume_strict_symbolic_shapes} {
    %__auto.mid_block.attentions.0.transformer_blocks.0.attn2.to_q.weight = util.global.load @__auto.mid_block.attentions.0.transformer_blocks.0.attn2.to_q.weight : tensor<1280x1280xf16>
    %0 = torch_c.from_builtin_tensor %__auto.mid_block.attentions.0.transformer_blocks.0.attn2.to_q.weight : tensor<1280x1280xf16> -> !torch.vtensor<[1280,1280],f16>
    %none = torch.constant.none
    %1 = torch.aten.linear %arg0, %0, %none : !torch.vtensor<[2,32,1280],f16>, !torch.vtensor<[1280,1280],f16>, !torch.none -> !torch.vtensor<[2,32,1280],f16>
    %__auto.mid_block.attentions.0.transformer_blocks.0.attn2.to_k.weight = util.global.load @__auto.mid_block.attentions.0.transformer_blocks.0.attn2.to_k.weight : tensor<1280x2048xf16>
    %2 = torch_c.from_builtin_tensor %__auto.mid_block.attentions.0.transformer_blocks.0.attn2.to_k.weight : tensor<1280x2048xf16> -> !torch.vtensor<[1280,2048],f16>
    %3 = torch.aten.linear %arg1, %2, %none : !torch.vtensor<[2,77,2048],f16>, !torch.vtensor<[1280,2048],f16>, !torch.none -> !torch.vtensor<[2,77,1280],f16>
    %__auto.mid_block.attentions.0.transformer_blocks.0.attn2.to_v.weight = util.global.load @__auto.mid_block.attentions.0.transformer_blocks.0.attn2.to_v.weight : tensor<1280x2048xf16>
    %4 = torch_c.from_builtin_tensor %__auto.mid_block.attentions.0.transformer_blocks.0.attn2.to_v.weight : tensor<1280x2048xf16> -> !torch.vtensor<[1280,2048],f16>
    %5 = torch.aten.linear %arg1, %4, %none : !torch.vtensor<[2,77,2048],f16>, !torch.vtensor<[1280,2048],f16>, !torch.none -> !torch.vtensor<[2,77,1280],f16>
    %int2 = torch.constant.int 2
    %int-1 = torch.constant.int -1
    %int20 = torch.constant.int 20
    %int64 = torch.constant.int 64
    %6 = torch.prim.ListConstruct %int2, %int-1, %int20, %int64 : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
    %7 = torch.aten.view %1, %6 : !torch.vtensor<[2,32,1280],f16>, !torch.list<int> -> !torch.vtensor<[2,32,20,64],f16>
    %int1 = torch.constant.int 1
    %8 = torch.aten.transpose.int %7, %int1, %int2 : !torch.vtensor<[2,32,20,64],f16>, !torch.int, !torch.int -> !torch.vtensor<[2,20,32,64],f16>
    %9 = torch.aten.view %3, %6 : !torch.vtensor<[2,77,1280],f16>, !torch.list<int> -> !torch.vtensor<[2,77,20,64],f16>
    %10 = torch.aten.transpose.int %9, %int1, %int2 : !torch.vtensor<[2,77,20,64],f16>, !torch.int, !torch.int -> !torch.vtensor<[2,20,77,64],f16>
    %11 = torch.aten.view %5, %6 : !torch.vtensor<[2,77,1280],f16>, !torch.list<int> -> !torch.vtensor<[2,77,20,64],f16>
    %12 = torch.aten.transpose.int %11, %int1, %int2 : !torch.vtensor<[2,77,20,64],f16>, !torch.int, !torch.int -> !torch.vtensor<[2,20,77,64],f16>
    %float0.000000e00 = torch.constant.float 0.000000e+00
    %false = torch.constant.bool false
    %13 = torch.aten.scaled_dot_product_attention %8, %10, %12, %none, %float0.000000e00, %false, %none, %false : !torch.vtensor<[2,20,32,64],f16>, !torch.vtensor<[2,20,77,64],f16>, !torch.vtensor<[2,20,77,64],f16>, !torch.none, !torch.float, !torch.bool, !torch.none, !torch.bool -> !torch.vtensor<[2,20,32,64],f16>
    %14 = torch.aten.transpose.int %13, %int1, %int2 : !torch.vtensor<[2,20,32,64],f16>, !torch.int, !torch.int -> !torch.vtensor<[2,32,20,64],f16>
    %int1280 = torch.constant.int 1280
    %15 = torch.prim.ListConstruct %int2, %int-1, %int1280 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
    %16 = torch.aten.view %14, %15 : !torch.vtensor<[2,32,20,64],f16>, !torch.list<int> -> !torch.vtensor<[2,32,1280],f16>
    %int5 = torch.constant.int 5
    %cpu = torch.constant.device "cpu"
    %int0 = torch.constant.int 0
    torch.aten._assert_tensor_metadata %16, %none, %none, %int5, %cpu, %int0 : !torch.vtensor<[2,32,1280],f16>, !torch.none, !torch.none, !torch.int, !torch.Device, !torch.int
    %__auto.mid_block.attentions.0.transformer_blocks.0.attn2.to_out.0.weight = util.global.load @__auto.mid_block.attentions.0.transformer_blocks.0.attn2.to_out.0.weight : tensor<1280x1280xf16>
    %17 = torch_c.from_builtin_tensor %__auto.mid_block.attentions.0.transformer_blocks.0.attn2.to_out.0.weight : tensor<1280x1280xf16> -> !torch.vtensor<[1280,1280],f16>
    %__auto.mid_block.attentions.0.transformer_blocks.0.attn2.to_out.0.bias = util.global.load @__auto.mid_block.attentions.0.transformer_blocks.0.attn2.to_out.0.bias : tensor<1280xf16>
    %18 = torch_c.from_builtin_tensor %__auto.mid_block.attentions.0.transformer_blocks.0.attn2.to_out.0.bias : tensor<1280xf16> -> !torch.vtensor<[1280],f16>
    %19 = torch.aten.linear %16, %17, %18 : !torch.vtensor<[2,32,1280],f16>, !torch.vtensor<[1280,1280],f16>, !torch.vtensor<[1280],f16> -> !torch.vtensor<[2,32,1280],f16>
    %20 = torch.aten.clone %19, %none : !torch.vtensor<[2,32,1280],f16>, !torch.none -> !torch.vtensor<[2,32,1280],f16>
    %float1.000000e00 = torch.constant.float 1.000000e+00
    %21 = torch.aten.div.Scalar %20, %float1.000000e00 : !torch.vtensor<[2,32,1280],f16>, !torch.float -> !torch.vtensor<[2,32,1280],f16>
    return %21 : !torch.vtensor<[2,32,1280],f16>
  }
}
