module @feed_forward {
  util.global private @__auto.mid_block.attentions.0.transformer_blocks.0.ff.net.0.proj.weight = #flow.parameter.named<"unet"::"mid_block.attentions.0.transformer_blocks.0.ff.net.0.proj.weight"> : tensor<10240x1280xf16>
  util.global private @__auto.mid_block.attentions.0.transformer_blocks.0.ff.net.0.proj.bias = #flow.parameter.named<"unet"::"mid_block.attentions.0.transformer_blocks.0.ff.net.0.proj.bias"> : tensor<10240xf16>
  util.global private @__auto.mid_block.attentions.0.transformer_blocks.0.ff.net.2.weight = #flow.parameter.named<"unet"::"mid_block.attentions.0.transformer_blocks.0.ff.net.2.weight"> : tensor<1280x5120xf16>
  util.global private @__auto.mid_block.attentions.0.transformer_blocks.0.ff.net.2.bias = #flow.parameter.named<"unet"::"mid_block.attentions.0.transformer_blocks.0.ff.net.2.bias"> : tensor<1280xf16>
  func.func @main(%arg0: !torch.vtensor<[2,32,1280],f16>) -> !torch.vtensor<[2,32,1280],f16> attributes {torch.assume_strict_symbolic_shapes} {
    %__auto.mid_block.attentions.0.transformer_blocks.0.ff.net.0.proj.weight = util.global.load @__auto.mid_block.attentions.0.transformer_blocks.0.ff.net.0.proj.weight : tensor<10240x1280xf16>
    %0 = torch_c.from_builtin_tensor %__auto.mid_block.attentions.0.transformer_blocks.0.ff.net.0.proj.weight : tensor<10240x1280xf16> -> !torch.vtensor<[10240,1280],f16>
    %__auto.mid_block.attentions.0.transformer_blocks.0.ff.net.0.proj.bias = util.global.load @__auto.mid_block.attentions.0.transformer_blocks.0.ff.net.0.proj.bias : tensor<10240xf16>
    %1 = torch_c.from_builtin_tensor %__auto.mid_block.attentions.0.transformer_blocks.0.ff.net.0.proj.bias : tensor<10240xf16> -> !torch.vtensor<[10240],f16>
    %2 = torch.aten.linear %arg0, %0, %1 : !torch.vtensor<[2,32,1280],f16>, !torch.vtensor<[10240,1280],f16>, !torch.vtensor<[10240],f16> -> !torch.vtensor<[2,32,10240],f16>
    %int5120 = torch.constant.int 5120
    %int-1 = torch.constant.int -1
    %3 = torch.aten.split.Tensor %2, %int5120, %int-1 : !torch.vtensor<[2,32,10240],f16>, !torch.int, !torch.int -> !torch.list<vtensor>
    %4:2 = torch.prim.ListUnpack %3 : !torch.list<vtensor> -> !torch.vtensor<[2,32,5120],f16>, !torch.vtensor<[2,32,5120],f16>
    %str = torch.constant.str "none"
    %5 = torch.aten.gelu %4#1, %str : !torch.vtensor<[2,32,5120],f16>, !torch.str -> !torch.vtensor<[2,32,5120],f16>
    %6 = torch.aten.mul.Tensor %4#0, %5 : !torch.vtensor<[2,32,5120],f16>, !torch.vtensor<[2,32,5120],f16> -> !torch.vtensor<[2,32,5120],f16>
    %none = torch.constant.none
    %7 = torch.aten.clone %6, %none : !torch.vtensor<[2,32,5120],f16>, !torch.none -> !torch.vtensor<[2,32,5120],f16>
    %__auto.mid_block.attentions.0.transformer_blocks.0.ff.net.2.weight = util.global.load @__auto.mid_block.attentions.0.transformer_blocks.0.ff.net.2.weight : tensor<1280x5120xf16>
    %8 = torch_c.from_builtin_tensor %__auto.mid_block.attentions.0.transformer_blocks.0.ff.net.2.weight : tensor<1280x5120xf16> -> !torch.vtensor<[1280,5120],f16>
    %__auto.mid_block.attentions.0.transformer_blocks.0.ff.net.2.bias = util.global.load @__auto.mid_block.attentions.0.transformer_blocks.0.ff.net.2.bias : tensor<1280xf16>
    %9 = torch_c.from_builtin_tensor %__auto.mid_block.attentions.0.transformer_blocks.0.ff.net.2.bias : tensor<1280xf16> -> !torch.vtensor<[1280],f16>
    %10 = torch.aten.linear %7, %8, %9 : !torch.vtensor<[2,32,5120],f16>, !torch.vtensor<[1280,5120],f16>, !torch.vtensor<[1280],f16> -> !torch.vtensor<[2,32,1280],f16>
    return %10 : !torch.vtensor<[2,32,1280],f16>
  }
}
