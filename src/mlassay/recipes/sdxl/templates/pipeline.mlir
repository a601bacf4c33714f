// Tokens to image, through three modules that are linked at run time.
!tokens = tensor<2x77xi64>
!latents = tensor<1x4x${side}x${side}xf16>
!context = tensor<${context}>
!pooled = tensor<${pooled}>
!time_ids = tensor<2x6xf16>
!image = tensor<1x3x${image_side}x${image_side}xf16>

module @pipeline {
  func.func private @prompt_encoder.main(!tokens, !tokens) -> (!context, !pooled)
  func.func private @scheduled_unet.main(!latents, !context, !pooled, !time_ids, tensor<1xf16>) -> !latents
  func.func private @vae_decoder.main(!latents) -> !image

  func.func @main(%token_ids: !tokens, %token_ids_2: !tokens, %noise: !latents,
                  %time_ids: !time_ids, %guidance: tensor<1xf16>) -> !image {
    %context, %pooled = func.call @prompt_encoder.main(%token_ids, %token_ids_2)
        : (!tokens, !tokens) -> (!context, !pooled)
    %latents = func.call @scheduled_unet.main(%noise, %context, %pooled, %time_ids, %guidance)
        : (!latents, !context, !pooled, !time_ids, tensor<1xf16>) -> !latents
    %image = func.call @vae_decoder.main(%latents) : (!latents) -> !image
    return %image : !image
  }
}
