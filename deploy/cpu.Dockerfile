# The engine of compose.yaml's `cpu` profile: the llama.cpp build that `make demo` runs.
FROM mambaorg/micromamba:2.10.0
RUN micromamba install --yes --name base --channel conda-forge 'llama.cpp=9222=cpu*' \
    && micromamba clean --yes --all --force-pkgs-dirs \
    && mkdir /home/$MAMBA_USER/.cache
