// The kernel writes only the first of its 64 results.
!in = !iree_tensor_ext.dispatch.tensor<readonly:tensor<64xf32>>
!out = !iree_tensor_ext.dispatch.tensor<writeonly:tensor<64xf32>>

func.func @main(%x: tensor<64xf32>) -> tensor<64xf32> {
  %y = flow.dispatch.workgroups(%x) : (tensor<64xf32>) -> tensor<64xf32> = (%in: !in, %out: !out) {
    %first = iree_tensor_ext.dispatch.tensor.load %in, offsets = [0], sizes = [1], strides = [1]
        : !in -> tensor<1xf32>
    iree_tensor_ext.dispatch.tensor.store %first, %out, offsets = [0], sizes = [1], strides = [1]
        : tensor<1xf32> -> !out
    flow.return
  } count() -> (index, index, index) {
    %one = arith.constant 1 : index
    flow.return %one, %one, %one : index, index, index
  }
  return %y : tensor<64xf32>
}
