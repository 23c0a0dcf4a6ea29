# Each group of settings is documented in its dataclass, starting from h3dnet.methods.fast.Fast.
defaults: [{field: warped_head}, _self_]

_target_: h3dnet.methods.fast.Fast
name: fast
prior: true
pixel_mm: 0.35
camera_weight: 10
solver: {cg_iterations: 8, regularisation: 2.0e-6, tolerance: 0.02}

grids:
  coarsest_grid: {cell_mm: 48, face_mm: 0.5, non_face_mm: 8.0}
  coarse_grid: {cell_mm: 20, face_mm: 0.8, non_face_mm: 4.0}
  medium_grid: {cell_mm: 8, face_mm: 0.8, non_face_mm: 1.5}
  fine_grid: {cell_mm: 3.5, face_mm: 0.14, non_face_mm: 0.4}

camera_init:
  wide_tracks:
    {steps: 3, spacing_mm: 4, match_tracks: true, wide_search: true, reuse_rays: true, track_outlier_scale: 2.7,
     free: [latents, cameras, motion], losses: [landmarks, correspondences, lids, reprojection]}
  tracks:
    {steps: 2, spacing_mm: 4, match_tracks: true, wide_search: true, reuse_rays: true,
     free: [latents, cameras, motion], losses: [landmarks, correspondences, lids, reprojection]}

# No stage lists outline, matching, eikonal, normals, predicted_normals or depth, so they are active in all four.
stages:
  code:
    {steps: 3, spacing_mm: 6, blur_mm: 3.0, outline_mm: 5, weights: {matching: 0.015}, free: [latents, cameras, motion],
     losses: [tracks, reprojection, landmarks, correspondences, lids, ear_outline, hairline]}
  coarse:
    {steps: 3, spacing_mm: 4, blur_mm: 2.0, outline_mm: 2, weights: {matching: 0.02}, search_mm: 20, match_tracks: true,
     free: [latents, cameras, motion, coarsest_grid, coarse_grid],
     losses: [landmarks, correspondences, lids, ear_outline, hairline, ears, contours, search, tracks, reprojection]}
  medium:
    {steps: 3, spacing_mm: 3, blur_mm: 0.75, outline_mm: 0.6, weights: {matching: 0.7}, non_face_weight: 0.3,
     search_mm: 7.5, match_tracks: true, reuse_rays: true,
     free: [latents, cameras, motion, coarsest_grid, coarse_grid, medium_grid],
     losses: [landmarks, correspondences, lids, ear_outline, hairline, ears, contours, search, tracks, reprojection, shading, photometric_bundle]}
  fine:
    {steps: 3, spacing_mm: 2, blur_mm: 0.55, outline_mm: 0.35, non_face_weight: 0.5, match_tracks: true, reuse_rays: true,
     free: [cameras, coarse_grid, medium_grid, fine_grid],
     losses: [ears, contours, tracks, reprojection, shading, photometric_bundle]}

weights: {landmarks: 0.25, hairline: 0.03, contours: 12.0, lids: 12.0, ear_outline: 4.0, tracks: 4.0, reprojection: 2, ears: 10.0,
  outline: 1.0, search: 3.0, matching: 130, photometric_bundle: 120, shading: 0.07, eikonal: 1.5, latent: 4.0, normals: 10, depth: 0.1,
  correspondences: 0.03, predicted_normals: 0.04}

losses:
  reprojection: {_target_: h3dnet.fitting.losses.tracks.Reprojection}
  photometric_bundle: {_target_: h3dnet.fitting.losses.photometric_bundle.PhotometricBundle, delta_pixels: 0.4}
  normals: {_target_: h3dnet.fitting.losses.cues.NormalMaps, outlier_scale: 0.2}
  depth: {_target_: h3dnet.fitting.losses.cues.DepthMaps, outlier_mm: 3}
  landmarks: {_target_: h3dnet.fitting.losses.landmarks.Landmarks, per_view: 160, outlier_sigmas: 2.5}
  correspondences: {_target_: h3dnet.fitting.losses.predictions.Correspondences, point_count: 400, track_scale: 25}
  predicted_normals: {_target_: h3dnet.fitting.losses.predictions.PredictedNormals, cell_mm: 4}
  tracks: {_target_: h3dnet.fitting.losses.tracks.TrackPoints, skin_sigma_pixels: 1.6}
  ears: {_target_: h3dnet.fitting.losses.ears.Ears, min_lateral_mm: 72, min_protrusion_mm: 1.0, core_mm: 0.6, max_thickening_mm: 1.0}
  outline: {_target_: h3dnet.fitting.losses.silhouette.Silhouette, max_rays: 6000,
    hair_height_mm: [4, 10], moving_body_weight: 0.25, sparse_density: [0.75, 0.45], neck_mm: [40, 15],
    midline_mm: [25, 12], profile_weight: 6, hull_margin_mm: 5, hull_penalty: 2, hair_outlier_sigmas: 2, exclusion_penalty_mm: 40}
  hairline: {_target_: h3dnet.fitting.losses.hairline.Hairline, hair_margin_mm: 2, skin_margin_mm: 4, outlier_mm: 8}
  contours: {_target_: h3dnet.fitting.losses.inner_contours.InnerContours, search_radius_mm: 4, pooling_radius_mm: 4, depth_gap_mm: [0.2, 1.0],
    contrast: [0.003, 0.02], sigma_pixels: 0.65}
  lids: {_target_: h3dnet.fitting.losses.lids.Lids, sigma_mm: 0.5, side_sigma_mm: 1.5, max_yaw_deg: 22}
  ear_outline: {_target_: h3dnet.fitting.losses.ear_outline.EarOutline, search_radius_mm: 12, sigma_mm: 2}
  search: {_target_: h3dnet.fitting.losses.plane_sweep.SweptHeights}
  matching: {_target_: h3dnet.fitting.losses.photo_consistency.PhotoConsistency, patch_radius: 1.5}
  shading: {_target_: h3dnet.fitting.losses.shading.Shading, degree: 4, non_face_weight: 0.2, explained_fraction: [0.14, 0.32]}
  eikonal: {_target_: h3dnet.fitting.losses.eikonal.Eikonal, scale: 0.2}

hull_clip: {cell_mm: 9, blend_mm: 12}
hull: {blur_mm: 9, body_margin_mm: 4, head_margin_mm: 44, nape_slope: 0.7, roundness: 0.8}
sampling:
  marching_steps: 2
  max_sources: 7
  max_search_views: 4
  max_subset_size: 2500
  min_visibility: 0.02
  hair_motion_mm: 2.5
  patches: {side: 5, min_spacing_mm: 0.6, spacing_per_blur: 1.2, noise_floor: 0.01, view_cauchy_scale: 0.5, min_mismatch: 0.05, max_mismatch: 0.7}
  sweep: {blur_mm: 1.0, step_mm: 1.25, neighbourhood_mm: 9, nms_radius_mm: 3.5, margins: [0.12, 0.35], stride: 3}
  bundle: {outlier_sigmas: 1.5, false_inlier_rate: 0.22, effective_inliers: 200, point_sigma_mm: 30}
tracker: {template_size: 15, search_radius: 7, blurs_mm: [0.33, 0.5, 0.8, 1.45], spacing_per_blur: 1.3, band_width: 3, saturation: 0.015,
  min_ncc: 0.45, min_peak_margin: 0.1, min_visibility: 0.1, max_tracks: 1500, sigma: 0.3}
motion_prior: {rotation_sigmas: [0.04, 0.07, 0.025], translation_sigma_mm: 2.75, static_sigma_scale: [0.05, 0.25], expression_sigma: 0.04, tail: 0.3,
  neutral_expression_margin: 1.0, expression_cauchy_scale_mm: 1.5}
hair_init: {outline_mm: 5, outline_weight: 40, parts_weight: 60, occluded_mm: 25, occluded_cost: 7, min_sigma: 0.1}
