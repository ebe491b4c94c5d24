site_name: sparse3d
strict: true
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., shared]
          options:
            # The extension chooses the members and their order, from each module's `__all__`.
            extensions: [tools/public_api.py]
            filters: []
            members_order: source
            group_by_category: false
            show_submodules: true
            show_if_no_docstring: true
            show_root_toc_entry: false
            show_source: false
            merge_init_into_class: true
            separate_signature: true
            line_length: 88
            docstring_section_style: list
nav:
  - index.md
  - installation.md
  - tutorial.md
  - recipes.md
  - Manual:
      - tensors.md
      - points.md
      - meshes.md
      - convolution.md
      - dimensions.md
      - layers.md
      - attention.md
      - trellis2-mlx.md
      - inference.md
      - checkpoints.md
      - tooling.md
      - deployment.md
      - limits.md
      - troubleshooting.md
      - compatibility.md
      - glossary.md
  - Reference:
      - reference.md
      - reference/pytorch.md
      - reference/mlx.md
      - reference/numpy.md
  - Hardware:
      - backends.md
      - gpu.md
      - apple.md
      - performance.md
  - Migrating:
      - migrating/run.md
      - migrating/spconv.md
      - migrating/trellis2.md
      - migrating/trellis.md
      - migrating/minkowski.md
      - migrating/torchsparse.md
      - migrating/packages.md
      - migrating/weights.md
  - Contributing:
      - architecture.md
      - testing.md
