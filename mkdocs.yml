# `./run mkdocs serve` shows the manual as a site, and `./run mkdocs build` writes it to build/site.
site_name: rtb
site_dir: build/site
strict: true
# So that the pages link to each other when they are opened as files, with no server.
use_directory_urls: false
exclude_docs: |
  /tools/
  !/tools/site.css
hooks: [docs/tools/site_hooks.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /examples/

theme:
  name: readthedocs
  highlightjs: false  # it would be loaded from the network; codehilite colours the code as the site is built
  navigation_depth: 3
extra_css: [tools/site.css]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/tools/griffe_extension.py]
            # A name in the reference is public API, so each page lists its members explicitly.
            members: false
            show_if_no_docstring: true
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            show_labels: false
            show_attribute_values: false
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            line_length: 88
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
              warn_unknown_params: false  # one entry may describe several parameters

markdown_extensions:
  - attr_list
  - mkdocs-click
  - codehilite:
      guess_lang: false
      noclasses: true
  - toc:
      permalink: "#"
      # It keeps a λ in an anchor, as GitHub does, so that one link serves both.
      slugify: !!python/name:markdown.extensions.toc.slugify_unicode

nav:
  - Home: README.md
  - Tutorial: tutorial.md
  - Guides:
      - guides/compare.md
      - guides/bid-log.md
      - guides/first-price.md
      - guides/own-learner.md
      - guides/embed.md
      - guides/ads.md
      - guides/compete.md
  - Topics:
      - replay.md
      - market.md
      - agents.md
      - learners.md
      - bid-function.md
      - data.md
      - ctr.md
  - Reference:
      - reference/commands.md
      - reference/core.md
      - reference/data.md
      - reference/agents.md
      - reference/studies.md
      - reference/ads.md
  - About:
      - results.md
      - performance.md
      - architecture.md
      - CHANGELOG.md
