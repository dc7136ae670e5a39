format: jb-book
root: book/intro
parts:
  - caption: Foundations
    chapters:
      - file: notebooks/data
      - file: notebooks/laws
  - caption: The kernels
    chapters:
      - file: notebooks/moe
      - file: notebooks/mla_decode
      - file: notebooks/mla_bmm
      - file: notebooks/prefill_attention
      - file: notebooks/mamba2
      - file: notebooks/gemm
      - file: notebooks/decode_attention
      - file: notebooks/collectives
  - caption: How far to trust an estimate
    chapters:
      - file: notebooks/accuracy
      - file: notebooks/audit
      - file: notebooks/plan
  - caption: Across GPUs and models
    chapters:
      - file: notebooks/across_gpus
      - file: notebooks/across_versions
      - file: notebooks/whole_model
      - file: notebooks/serving_accuracy
  - caption: Recipes
    chapters:
      - file: notebooks/your_measurements
      - file: notebooks/report
        title: An example report
  - caption: Reference
    chapters:
      - file: book/reference/tables
