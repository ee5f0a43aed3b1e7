# conda env create -f environment.yml && conda activate archlab && archlab figures
name: archlab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pytorch>=2.9
  - click>=8.2
  - cloudpickle>=3.1
  - filelock>=3.16
  - ipywidgets>=7.7
  - jinja2>=3.1
  - jupyterlab>=4.3
  - lazy-loader>=0.4
  - matplotlib-base>=3.9
  - numpy>=2
  - pandas>=2.2
  - papermill>=2.6
  - platformdirs>=4
  - pooch>=1.8
  - psutil>=6
  - pyarrow>=17
  - pydantic>=2.9
  - pylatexenc>=2.10
  - safetensors>=0.7
  - scipy>=1.14
  - seaborn-base>=0.13
  - tabulate>=0.9
  - tokenizers>=0.21,<1
  - tqdm>=4.66
  - pip
  - pip:
      - -e .  # also brings chardet and loky
