site_name: sparsekit
site_dir: build/site
strict: true
hooks: [docs/hooks.py]
exclude_docs: |
  /hooks.py
  __pycache__/

not_in_nav: /benchmarks/

theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 3

validation:
  absolute_links: warn
  anchors: warn
  unrecognized_links: warn

markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  # GitHub's anchors, so that one link serves both.
  - toc: { slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } } }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [build/installed]
          options:
            docstring_style: numpy
            docstring_section_style: list
            # Types stand in the docstrings, in words: most annotations say only `Any`.
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false # Some pass through `**options`.
            extensions: [docs/hooks.py:PlainTypes]
            filters: ["!^_", "^__(r?matmul|getitem|call)__$"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
