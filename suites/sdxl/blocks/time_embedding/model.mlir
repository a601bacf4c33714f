module @time_embedding {
  util.global private @__auto.time_embedding.linear_1.weight = #flow.parameter.named<"unet"::"time_embedding.linear_1.weight"> : tensor<1280x320xf16>
  util.global private @__auto.time_embedding.linear_1.bias = #flow.parameter.named<"unet"::"time_embedding.linear_1.bias"> : tensor<1280xf16>
  util.global private @__auto.time_embedding.linear_2.weight = #flow.parameter.named<"unet"::"time_embedding.linear_2.weight"> : tensor<1280x1280xf16>
  util.global private @__auto.time_embedding.linear_2.bias = #flow.parameter.named<"unet"::"time_embedding.linear_2.bias"> : tensor<1280xf16>
  util.global private @__auto.add_embedding.linear_1.weight = #flow.parameter.named<"unet"::"add_embedding.linear_1.weight"> : tensor<1280x2816xf16>
  util.global private @__auto.add_embedding.linear_1.bias = #flow.parameter.named<"unet"::"add_embedding.linear_1.bias"> : tensor<1280xf16>
  util.global private @__auto.add_embedding.linear_2.weight = #flow.parameter.named<"unet"::"add_embedding.linear_2.weight"> : tensor<1280x1280xf16>
  util.global private @__auto.add_embedding.linear_2.bias = #flow.parameter.named<"unet"::"add_embedding.linear_2.bias"> : tensor<1280xf16>
  func.func @main(%arg0: !torch.vtensor<[1],f32>, %arg1: !torch.vtensor<[2,1280],f16>, %arg2: !torch.vtensor<[2,6],f16>) -> !torch.vtensor<[2,1280],f16> attributes {torch.assume_strict_symbolic_shapes} {
    %int2 = torch.constant.int 2
    %0 = torch.prim.ListConstruct %int2 : (!torch.int) -> !torch.list<int>
    %false = torch.constant.bool false
    %1 = torch.aten.expand %arg0, %0, %false : !torch.vtensor<[1],f32>, !torch.list<int>, !torch.bool -> !torch.vtensor<[2],f32>
    %int0 = torch.constant.int 0
    %int160 = torch.constant.int 160
    %int6 = torch.constant.int 6
    %none = torch.constant.none
    %cpu = torch.constant.device "cpu"
    %2 = torch.aten.arange.start %int0, %int160, %int6, %none, %cpu, %false : !torch.int, !torch.int, !torch.int, !torch.none, !torch.Device, !torch.bool -> !torch.vtensor<[160],f32>
    %float-9.210340e00 = torch.constant.float -9.2103403719761836
    %3 = torch.aten.mul.Scalar %2, %float-9.210340e00 : !torch.vtensor<[160],f32>, !torch.float -> !torch.vtensor<[160],f32>
    %4 = torch.aten.div.Scalar %3, %int160 : !torch.vtensor<[160],f32>, !torch.int -> !torch.vtensor<[160],f32>
    %5 = torch.aten.exp %4 : !torch.vtensor<[160],f32> -> !torch.vtensor<[160],f32>
    %int1 = torch.constant.int 1
    %6 = torch.aten.unsqueeze %1, %int1 : !torch.vtensor<[2],f32>, !torch.int -> !torch.vtensor<[2,1],f32>
    torch.aten._assert_tensor_metadata %6, %none, %none, %int6, %cpu, %int0 : !torch.vtensor<[2,1],f32>, !torch.none, !torch.none, !torch.int, !torch.Device, !torch.int
    %7 = torch.aten.unsqueeze %5, %int0 : !torch.vtensor<[160],f32>, !torch.int -> !torch.vtensor<[1,160],f32>
    %8 = torch.aten.mul.Tensor %6, %7 : !torch.vtensor<[2,1],f32>, !torch.vtensor<[1,160],f32> -> !torch.vtensor<[2,160],f32>
    %9 = torch.aten.mul.Scalar %8, %int1 : !torch.vtensor<[2,160],f32>, !torch.int -> !torch.vtensor<[2,160],f32>
    %10 = torch.aten.sin %9 : !torch.vtensor<[2,160],f32> -> !torch.vtensor<[2,160],f32>
    %11 = torch.aten.cos %9 : !torch.vtensor<[2,160],f32> -> !torch.vtensor<[2,160],f32>
    %12 = torch.prim.ListConstruct %10, %11 : (!torch.vtensor<[2,160],f32>, !torch.vtensor<[2,160],f32>) -> !torch.list<vtensor>
    %int-1 = torch.constant.int -1
    %13 = torch.aten.cat %12, %int-1 : !torch.list<vtensor>, !torch.int -> !torch.vtensor<[2,320],f32>
    %int9223372036854775807 = torch.constant.int 9223372036854775807
    %14 = torch.aten.slice.Tensor %13, %int1, %int160, %int9223372036854775807, %int1 : !torch.vtensor<[2,320],f32>, !torch.int, !torch.int, !torch.int, !torch.int -> !torch.vtensor<[2,160],f32>
    %15 = torch.aten.slice.Tensor %13, %int1, %int0, %int160, %int1 : !torch.vtensor<[2,320],f32>, !torch.int, !torch.int, !torch.int, !torch.int -> !torch.vtensor<[2,160],f32>
    %16 = torch.prim.ListConstruct %14, %15 : (!torch.vtensor<[2,160],f32>, !torch.vtensor<[2,160],f32>) -> !torch.list<vtensor>
    %17 = torch.aten.cat %16, %int-1 : !torch.list<vtensor>, !torch.int -> !torch.vtensor<[2,320],f32>
    torch.aten._assert_tensor_metadata %17, %none, %none, %int6, %cpu, %int0 : !torch.vtensor<[2,320],f32>, !torch.none, !torch.none, !torch.int, !torch.Device, !torch.int
    %int5 = torch.constant.int 5
    %18 = torch.prims.convert_element_type %17, %int5 : !torch.vtensor<[2,320],f32>, !torch.int -> !torch.vtensor<[2,320],f16>
    %__auto.time_embedding.linear_1.weight = util.global.load @__auto.time_embedding.linear_1.weight : tensor<1280x320xf16>
    %19 = torch_c.from_builtin_tensor %__auto.time_embedding.linear_1.weight : tensor<1280x320xf16> -> !torch.vtensor<[1280,320],f16>
    %__auto.time_embedding.linear_1.bias = util.global.load @__auto.time_embedding.linear_1.bias : tensor<1280xf16>
    %20 = torch_c.from_builtin_tensor %__auto.time_embedding.linear_1.bias : tensor<1280xf16> -> !torch.vtensor<[1280],f16>
    %21 = torch.aten.linear %18, %19, %20 : !torch.vtensor<[2,320],f16>, !torch.vtensor<[1280,320],f16>, !torch.vtensor<[1280],f16> -> !torch.vtensor<[2,1280],f16>
    %22 = torch.aten.silu %21 : !torch.vtensor<[2,1280],f16> -> !torch.vtensor<[2,1280],f16>
    %__auto.time_embedding.linear_2.weight = util.global.load @__auto.time_embedding.linear_2.weight : tensor<1280x1280xf16>
    %23 = torch_c.from_builtin_tensor %__auto.time_embedding.linear_2.weight : tensor<1280x1280xf16> -> !torch.vtensor<[1280,1280],f16>
    %__auto.time_embedding.linear_2.bias = util.global.load @__auto.time_embedding.linear_2.bias : tensor<1280xf16>
    %24 = torch_c.from_builtin_tensor %__auto.time_embedding.linear_2.bias : tensor<1280xf16> -> !torch.vtensor<[1280],f16>
    %25 = torch.aten.linear %22, %23, %24 : !torch.vtensor<[2,1280],f16>, !torch.vtensor<[1280,1280],f16>, !torch.vtensor<[1280],f16> -> !torch.vtensor<[2,1280],f16>
    %int12 = torch.constant.int 12
    %26 = torch.prim.ListConstruct %int12 : (!torch.int) -> !torch.list<int>
    %27 = torch.aten.view %arg2, %26 : !torch.vtensor<[2,6],f16>, !torch.list<int> -> !torch.vtensor<[12],f16>
    %int128 = torch.constant.int 128
    %28 = torch.aten.arange.start %int0, %int128, %int6, %none, %cpu, %false : !torch.int, !torch.int, !torch.int, !torch.none, !torch.Device, !torch.bool -> !torch.vtensor<[128],f32>
    %29 = torch.aten.mul.Scalar %28, %float-9.210340e00 : !torch.vtensor<[128],f32>, !torch.float -> !torch.vtensor<[128],f32>
    %30 = torch.aten.div.Scalar %29, %int128 : !torch.vtensor<[128],f32>, !torch.int -> !torch.vtensor<[128],f32>
    %31 = torch.aten.exp %30 : !torch.vtensor<[128],f32> -> !torch.vtensor<[128],f32>
    %32 = torch.aten.unsqueeze %27, %int1 : !torch.vtensor<[12],f16>, !torch.int -> !torch.vtensor<[12,1],f16>
    torch.aten._assert_tensor_metadata %32, %none, %none, %int5, %cpu, %int0 : !torch.vtensor<[12,1],f16>, !torch.none, !torch.none, !torch.int, !torch.Device, !torch.int
    %33 = torch.prims.convert_element_type %32, %int6 : !torch.vtensor<[12,1],f16>, !torch.int -> !torch.vtensor<[12,1],f32>
    %34 = torch.aten.unsqueeze %31, %int0 : !torch.vtensor<[128],f32>, !torch.int -> !torch.vtensor<[1,128],f32>
    %35 = torch.aten.mul.Tensor %33, %34 : !torch.vtensor<[12,1],f32>, !torch.vtensor<[1,128],f32> -> !torch.vtensor<[12,128],f32>
    %36 = torch.aten.mul.Scalar %35, %int1 : !torch.vtensor<[12,128],f32>, !torch.int -> !torch.vtensor<[12,128],f32>
    %37 = torch.aten.sin %36 : !torch.vtensor<[12,128],f32> -> !torch.vtensor<[12,128],f32>
    %38 = torch.aten.cos %36 : !torch.vtensor<[12,128],f32> -> !torch.vtensor<[12,128],f32>
    %39 = torch.prim.ListConstruct %37, %38 : (!torch.vtensor<[12,128],f32>, !torch.vtensor<[12,128],f32>) -> !torch.list<vtensor>
    %40 = torch.aten.cat %39, %int-1 : !torch.list<vtensor>, !torch.int -> !torch.vtensor<[12,256],f32>
    %41 = torch.aten.slice.Tensor %40, %int1, %int128, %int9223372036854775807, %int1 : !torch.vtensor<[12,256],f32>, !torch.int, !torch.int, !torch.int, !torch.int -> !torch.vtensor<[12,128],f32>
    %42 = torch.aten.slice.Tensor %40, %int1, %int0, %int128, %int1 : !torch.vtensor<[12,256],f32>, !torch.int, !torch.int, !torch.int, !torch.int -> !torch.vtensor<[12,128],f32>
    %43 = torch.prim.ListConstruct %41, %42 : (!torch.vtensor<[12,128],f32>, !torch.vtensor<[12,128],f32>) -> !torch.list<vtensor>
    %44 = torch.aten.cat %43, %int-1 : !torch.list<vtensor>, !torch.int -> !torch.vtensor<[12,256],f32>
    %45 = torch.prim.ListConstruct %int2, %int-1 : (!torch.int, !torch.int) -> !torch.list<int>
    %46 = torch.aten.view %44, %45 : !torch.vtensor<[12,256],f32>, !torch.list<int> -> !torch.vtensor<[2,1536],f32>
    %47 = torch.prim.ListConstruct %arg1, %46 : (!torch.vtensor<[2,1280],f16>, !torch.vtensor<[2,1536],f32>) -> !torch.list<vtensor>
    %48 = torch.aten.cat %47, %int-1 : !torch.list<vtensor>, !torch.int -> !torch.vtensor<[2,2816],f32>
    torch.aten._assert_tensor_metadata %48, %none, %none, %int6, %cpu, %int0 : !torch.vtensor<[2,2816],f32>, !torch.none, !torch.none, !torch.int, !torch.Device, !torch.int
    %49 = torch.prims.convert_element_type %48, %int5 : !torch.vtensor<[2,2816],f32>, !torch.int -> !torch.vtensor<[2,2816],f16>
    %__auto.add_embedding.linear_1.weight = util.global.load @__auto.add_embedding.linear_1.weight : tensor<1280x2816xf16>
    %50 = torch_c.from_builtin_tensor %__auto.add_embedding.linear_1.weight : tensor<1280x2816xf16> -> !torch.vtensor<[1280,2816],f16>
    %__auto.add_embedding.linear_1.bias = util.global.load @__auto.add_embedding.linear_1.bias : tensor<1280xf16>
    %51 = torch_c.from_builtin_tensor %__auto.add_embedding.linear_1.bias : tensor<1280xf16> -> !torch.vtensor<[1280],f16>
    %52 = torch.aten.linear %49, %50, %51 : !torch.vtensor<[2,2816],f16>, !torch.vtensor<[1280,2816],f16>, !torch.vtensor<[1280],f16> -> !torch.vtensor<[2,1280],f16>
    %53 = torch.aten.silu %52 : !torch.vtensor<[2,1280],f16> -> !torch.vtensor<[2,1280],f16>
    %__auto.add_embedding.linear_2.weight = util.global.load @__auto.add_embedding.linear_2.weight : tensor<1280x1280xf16>
    %54 = torch_c.from_builtin_tensor %__auto.add_embedding.linear_2.weight : tensor<1280x1280xf16> -> !torch.vtensor<[1280,1280],f16>
    %__auto.add_embedding.linear_2.bias = util.global.load @__auto.add_embedding.linear_2.bias : tensor<1280xf16>
    %55 = torch_c.from_builtin_tensor %__auto.add_embedding.linear_2.bias : tensor<1280xf16> -> !torch.vtensor<[1280],f16>
    %56 = torch.aten.linear %53, %54, %55 : !torch.vtensor<[2,1280],f16>, !torch.vtensor<[1280,1280],f16>, !torch.vtensor<[1280],f16> -> !torch.vtensor<[2,1280],f16>
    %57 = torch.aten.add.Tensor %25, %56, %int1 : !torch.vtensor<[2,1280],f16>, !torch.vtensor<[2,1280],f16>, !torch.int -> !torch.vtensor<[2,1280],f16>
    return %57 : !torch.vtensor<[2,1280],f16>
  }
}
