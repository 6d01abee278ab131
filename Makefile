# Each target does its own set-up. To use an environment that is already installed, give VENV=/its/path.
PYTHON ?= python3
VENV = .venv
TORCH_BACKEND ?= auto

python = "$(VENV)/bin/python"
# A project made by `sidmill init` carries sidmill as a wheel, and a checkout as source.
wheel = $(wildcard vendor/sidmill-*.whl)
package = $(if $(wheel),$(wheel),--editable .)
run_extras = pipeline,demo,serve
# uv installs in a fraction of pip's time. It is told of pip's index, and pip takes over where uv fails.
index = $(or $(PIP_INDEX_URL),$(shell $(python) -m pip config get global.index-url 2>/dev/null))
uv_install = $(addprefix UV_DEFAULT_INDEX=,$(patsubst %,'%',$(index))) $(python) -m uv pip install --quiet --system-certs --constraint requirements.lock
install = @echo "Installing $(1)"; $(uv_install) $(1) || $(python) -m pip install --quiet --constraint requirements.lock $(1)
needs = $(if $(filter .venv,$(VENV)),.venv/installed-$(1))
recipe = $(if $(RECIPE),--recipe "$$RECIPE")
accept = $(if $(filter 1,$(ACCEPT)),--accept)
extra = $(filter $(notdir $(wildcard recipes/*)),$(RECIPE))

export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))

.PHONY: help train ui tensorboard prune retrain schedule serve rollback erase sweep team grant deploy worker demo-recommend demo-retrain

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-13s %s\n", $$1, $$2}' Makefile

train: $(call needs,run) $(foreach name,$(extra),$(call needs,extra-$(name))) ## Turn the catalog in params.yaml into semantic IDs; run it again to resume [RECIPE=name trains another]
	@exec $(python) -m pipelines train $(recipe)

ui: $(call needs,run) ## Serve MLflow's UI [PORT=5000]
	@exec $(python) -m sidmill project ui --port $(or $(PORT),5000)

tensorboard: $(call needs,run) ## Serve TensorBoard [PORT=6006]
	@exec $(python) -m tensorboard.main --logdir work/tensorboard --host 127.0.0.1 --port $(or $(PORT),6006) --load_fast false

prune: $(call needs,run) ## Delete superseded runs and releases now [DRY_RUN=1 only lists them] [RECIPE=name]
	@exec $(python) -m sidmill project prune $(recipe) $(if $(DRY_RUN),--dry-run)

retrain: $(call needs,run) ## If the data changed: append or retrain, gate, promote [FORCE=1 retrains anyway; ACCEPT=1 takes an unusual log]
	@exec $(python) -m pipelines retrain $(if $(FORCE),--force) $(accept)

schedule: $(call needs,run) ## Start a Prefect server and run retrain on the cron in params.yaml [PORT=4200]
	@exec $(python) -m pipelines schedule --port $(or $(PORT),4200)

serve: $(call needs,run) ## Serve the champion and any recommender, and follow each promotion [PORT=8000 WORKERS=1 HOST=127.0.0.1 ARGS=...]
	@exec $(python) -m sidmill serve releases/champion $(addprefix --recommender ,$(wildcard releases/recommender)) \
		--port $(or $(PORT),8000) --workers $(or $(WORKERS),1) $(if $(filter command line,$(origin HOST)),--host $(HOST)) $(ARGS)

rollback: $(call needs,run) ## Make the champion's parent the champion [TO=name for another release]
	@exec $(python) -m sidmill project rollback $(if $(TO),"$$TO")

erase: $(call needs,run) ## Once the rows of CUSTOMER=key are out of your files, retrain, and delete every earlier release and copy of the data [ACCEPT=1]
	@$(python) -m sidmill project check-removed -- "$${CUSTOMER:?name the customer, as in: make erase CUSTOMER=17850}"
	@$(python) -m pipelines retrain --force $(accept)
	@exec $(python) -m sidmill project delete-the-past

sweep: $(call needs,run) ## Try each combination under `sweep` in params.yaml, and compare them
	@exec $(python) -m sidmill project sweep

team: $(call needs,extra-team) ## Install what S3 and PostgreSQL need

grant: team ## As MLflow's admin, let TO="ana worker" write to this project's experiment and models [RECIPE=name]
	@exec $(python) -m sidmill project grant $(recipe) $${TO:?name the users, as in: make grant TO=ana}

deploy: team ## Register train and retrain with your team's Prefect server [POOL=sidmill]
	@exec $(python) -m pipelines deploy --pool "$${POOL:-sidmill}"

worker: team ## Run the deployed flows on this machine [POOL=sidmill]
	@exec $(python) -m pipelines worker --pool "$${POOL:-sidmill}"

demo-recommend: train ## Train a recommender on the demo's ratings, and ask it what to watch after three films
	@rm -rf work/demo-recommender
	@$(python) -m sidmill recommender fit data/release --interactions demo --out work/demo-recommender --set prepare.split=none
	@for film in '1 Toy Story' '1214 Alien' '5618 Spirited Away'; do printf '\nAfter %s:\n' "$${film#* }"; \
		$(python) -m sidmill recommend work/demo-recommender --history "$${film%% *}" --top 3 || exit; done

demo-retrain: $(call needs,run) ## Replay ten years of the demo catalog: frozen, budgeted and from scratch
	@exec $(python) -m sidmill project replay

.venv/bin/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("sidmill needs Python 3.11 or later. Name one, as in: make train PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

# uv gets the CPU build of torch where there is no GPU. A wheel that pip has on disk comes first, unless a build is named.
.venv/installed-torch: requirements.lock | .venv/bin/pip
	$(python) -m pip install --quiet --constraint requirements.lock uv
ifeq ($(TORCH_BACKEND),auto)
	@$(python) -m pip install --quiet --no-index --no-deps --no-compile --constraint requirements.lock torch 2>/dev/null || \
		$(uv_install) --torch-backend auto torch || echo "torch will come from the package index."
else
	@$(uv_install) --torch-backend $(TORCH_BACKEND) torch || \
		{ echo "TORCH_BACKEND: the $(TORCH_BACKEND) build of torch could not be installed. Try cpu, cu126 or cu130." >&2; exit 1; }
endif
	@touch $@

.venv/installed-run: $(or $(wheel),pyproject.toml) .venv/installed-torch
	$(if $(wheel),@$(python) -m pip install --quiet --force-reinstall --no-deps $(wheel))
	$(call install,$(package)'[$(run_extras)]')
	@touch $@

.venv/installed-extra-%: .venv/installed-run
	$(call install,$(package)'[$(subst _,-,$*)]')
	@touch $@

# For work on sidmill itself. `sidmill init` leaves out this line and all below it.
.PHONY: test lint bench lock
dev_extras = $(run_extras),team,ray,dense-descriptors,bench,dev

test: $(call needs,dev) ## Run every test, in two processes [ARGS="tests/engine -x -n 0"]
	PYTHONDONTWRITEBYTECODE= $(python) -m pytest -n 2 --dist loadgroup --no-loadscope-reorder $(ARGS)

lint: $(call needs,dev) ## Check style, types and the direction of imports
	$(python) -m ruff check .
	$(python) -m ruff format --check .
	$(python) -m mypy
	"$(VENV)/bin/lint-imports"

bench: $(call needs,dev) ## Run the benchmarks [ARGS=...]
	$(python) -m benchmarks $(ARGS)

lock: $(call needs,dev) ## Write the installed versions to requirements.lock
	$(python) -m pip list --format freeze --exclude sidmill --exclude pip --exclude uv | sed 's/+.*//' > requirements.lock

.venv/installed-dev: pyproject.toml .venv/installed-torch
	$(call install,--editable '.[$(dev_extras)]')
	@touch $@ .venv/installed-run
