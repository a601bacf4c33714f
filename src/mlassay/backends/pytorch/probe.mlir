// The trivial model of workers/probing.py.
func.func @main(%x: !torch.vtensor<[4,8],f32>) -> !torch.vtensor<[4,8],f32> {
  %none = torch.constant.none
  %first = torch.constant.float -1.0
  %last = torch.constant.float 1.0
  %count = torch.constant.int 64
  %side = torch.constant.int 8
  %shape = torch.prim.ListConstruct %side, %side : (!torch.int, !torch.int) -> !torch.list<int>
  %steps = torch.aten.linspace %first, %last, %count, %none, %none, %none, %none : !torch.float, !torch.float, !torch.int, !torch.none, !torch.none, !torch.none, !torch.none -> !torch.vtensor<[64],f32>
  %w = torch.aten.view %steps, %shape : !torch.vtensor<[64],f32>, !torch.list<int> -> !torch.vtensor<[8,8],f32>
  %y = torch.aten.mm %x, %w : !torch.vtensor<[4,8],f32>, !torch.vtensor<[8,8],f32> -> !torch.vtensor<[4,8],f32>
  return %y : !torch.vtensor<[4,8],f32>
}
