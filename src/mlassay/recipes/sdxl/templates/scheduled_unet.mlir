// Euler steps with classifier-free guidance, round a UNet that is linked at run time.
!latents = tensor<1x4x${side}x${side}xf16>
!pair = tensor<2x4x${side}x${side}xf16>
!context = tensor<${context}>
!pooled = tensor<${pooled}>
!time_ids = tensor<2x6xf16>

#each = affine_map<(n, c, h, w) -> (n, c, h, w)>
#first = affine_map<(n, c, h, w) -> (0, c, h, w)>
#scalar = affine_map<(n, c, h, w) -> (0)>

module @scheduled_unet {
  func.func private @unet.main(!pair, tensor<1xf32>, !context, !pooled, !time_ids) -> !pair

  func.func @main(%noise: !latents, %context: !context, %pooled: !pooled, %time_ids: !time_ids,
                  %guidance: tensor<1xf16>) -> !latents {
    %timesteps = arith.constant dense<${timesteps}> : tensor<${steps}xf32>
    %sigmas = arith.constant dense<${sigmas}> : tensor<${steps}xf32>
    %next_sigmas = arith.constant dense<${next_sigmas}> : tensor<${steps}xf32>
    %noise_scale = arith.constant ${noise_scale} : f32
    %one = arith.constant 1.0 : f32
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %steps = arith.constant ${steps} : index
    %empty = tensor.empty() : !latents
    %empty_pair = tensor.empty() : !pair

    %start = linalg.generic {
        indexing_maps = [#each, #each],
        iterator_types = ["parallel", "parallel", "parallel", "parallel"]}
        ins(%noise : !latents) outs(%empty : !latents) {
    ^bb0(%x: f16, %unused: f16):
      %wide = arith.extf %x : f16 to f32
      %scaled = arith.mulf %wide, %noise_scale : f32
      %narrow = arith.truncf %scaled : f32 to f16
      linalg.yield %narrow : f16
    } -> !latents

    %end = scf.for %step = %c0 to %steps step %c1 iter_args(%latents = %start) -> !latents {
      %timestep = tensor.extract_slice %timesteps[%step] [1] [1] : tensor<${steps}xf32> to tensor<1xf32>
      %sigma = tensor.extract_slice %sigmas[%step] [1] [1] : tensor<${steps}xf32> to tensor<1xf32>
      %next_sigma = tensor.extract_slice %next_sigmas[%step] [1] [1] : tensor<${steps}xf32> to tensor<1xf32>

      // latents / sqrt(sigma^2 + 1), once for each prompt.
      %pair = linalg.generic {
          indexing_maps = [#first, #scalar, #each],
          iterator_types = ["parallel", "parallel", "parallel", "parallel"]}
          ins(%latents, %sigma : !latents, tensor<1xf32>) outs(%empty_pair : !pair) {
      ^bb0(%x: f16, %s: f32, %unused: f16):
        %square = arith.mulf %s, %s : f32
        %variance = arith.addf %square, %one : f32
        %deviation = math.sqrt %variance : f32
        %wide = arith.extf %x : f16 to f32
        %scaled = arith.divf %wide, %deviation : f32
        %narrow = arith.truncf %scaled : f32 to f16
        linalg.yield %narrow : f16
      } -> !pair

      %predictions = func.call @unet.main(%pair, %timestep, %context, %pooled, %time_ids)
          : (!pair, tensor<1xf32>, !context, !pooled, !time_ids) -> !pair
      %negative = tensor.extract_slice %predictions[0, 0, 0, 0] [1, 4, ${side}, ${side}] [1, 1, 1, 1] : !pair to !latents
      %positive = tensor.extract_slice %predictions[1, 0, 0, 0] [1, 4, ${side}, ${side}] [1, 1, 1, 1] : !pair to !latents

      // latents + (next_sigma - sigma) * (negative + guidance * (positive - negative))
      %next = linalg.generic {
          indexing_maps = [#each, #each, #each, #scalar, #scalar, #scalar, #each],
          iterator_types = ["parallel", "parallel", "parallel", "parallel"]}
          ins(%latents, %negative, %positive, %guidance, %sigma, %next_sigma
              : !latents, !latents, !latents, tensor<1xf16>, tensor<1xf32>, tensor<1xf32>)
          outs(%empty : !latents) {
      ^bb0(%x: f16, %n: f16, %p: f16, %g: f16, %from: f32, %to: f32, %unused: f16):
        %wide_x = arith.extf %x : f16 to f32
        %wide_n = arith.extf %n : f16 to f32
        %wide_p = arith.extf %p : f16 to f32
        %wide_g = arith.extf %g : f16 to f32
        %difference = arith.subf %wide_p, %wide_n : f32
        %push = arith.mulf %wide_g, %difference : f32
        %slope = arith.addf %wide_n, %push : f32
        %distance = arith.subf %to, %from : f32
        %change = arith.mulf %slope, %distance : f32
        %moved = arith.addf %wide_x, %change : f32
        %narrow = arith.truncf %moved : f32 to f16
        linalg.yield %narrow : f16
      } -> !latents
      scf.yield %next : !latents
    }
    return %end : !latents
  }
}
