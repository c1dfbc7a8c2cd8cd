"""What `--help` says of each command."""

OVERVIEW = """\
ramet: reinforcement learning of language models on rewards that a program can check.

usage: ramet train [RECIPE | FILE.toml] [--out DIR] [--section.key VALUE ...]
       ramet check [RECIPE | FILE.toml] [--section.key VALUE ...]
       ramet eval [RUN_DIR | FILE] [--out DIR] [--section.key VALUE ...]
       ramet grade TASK FILE [--section.key VALUE ...]
       ramet data [RECIPE | FILE.toml] [--out DIR] [--task.key VALUE ...]
       ramet study RECIPE | FILE.toml [--out DIR] [--seeds 1,2,3] [--section.key VALUE ...]
       ramet report DIR ... [--out FILE.html] [--save png,svg,csv]
       ramet modal [check | study] [RECIPE | FILE.toml] [--gpu TYPE:N] [...]
       ramet modal eval | fetch RUN [...]
       ramet --version

Start with `ramet train quickstart`. `ramet train --help` explains every setting."""

TRAIN_HELP = """\
usage: ramet train [RECIPE | FILE.toml] [--out DIR] [--section.key VALUE ...] [--accept-changes]

Trains a model. The same command again resumes the run, and a higher --steps extends it.
Settings are the defaults, then the recipe or file, then the flags. Recipes: {recipes}.

  --accept-changes
      Resume although settings, data or reward code differ from those of the checkpoint."""

CHECK_HELP = """\
usage: ramet check [RECIPE | FILE.toml] [--section.key VALUE ...]

Tries a run before you pay for it, with the arguments of `ramet train`, and saves nothing. It grades
the gold answers, shows a prompt, samples a few groups and times an update. It then reports memory,
time, truncation and the learning signal, and exits with 1 if the run is doomed."""

EVAL_HELP = """\
usage: ramet eval RUN_DIR | FILE [--out DIR] [--section.key VALUE ...]
       ramet eval [RECIPE | FILE.toml] --model NAME [--out DIR] [--section.key VALUE ...]

Evaluates the final model of a run with that run's settings, or else the model given by --model.
FILE holds saved responses, and needs no model: a run's rollouts, or rows as for `ramet grade`.
With --out, the metrics and responses are saved there. Settings for training have no effect."""

GRADE_HELP = """\
usage: ramet grade TASK FILE [--section.key VALUE ...]

Grades saved responses, and prints one JSON verdict a line, in order. Each row of FILE holds
`response` and the task's columns: `answer`, or `nums` and `target`. Only task settings apply."""

DATA_HELP = """\
usage: ramet data [RECIPE | FILE.toml] [--out DIR] [--task.key VALUE ...]

Prints the training problems as they were read, one JSON object a line. With --out, writes
train.parquet and test.parquet there in verl's format. Only task settings and eval.sets apply."""

STUDY_HELP = """\
usage: ramet study RECIPE | FILE.toml [--out DIR] [--section.key VALUE ...]

Trains every arm with every seed, and compares each arm with the first. The same command again
resumes the study. Settings given as flags apply to all the arms. Recipes: {studies}.

  --seeds 1,2,3     In place of the file's.
  --metric NAME     What to compare; by default the final eval/pass@1.
  --prepare         Check every run and write its settings, and train none."""

REPORT_HELP = """\
usage: ramet report DIR ... [--out FILE.html] [--save png,svg,csv]

Writes report.html for a run, for several runs side by side, or for a study, finished or not.

  --out FILE.html   By default report.html in DIR, or for several runs in the current folder.
  --save FORMATS    Also saves each plot and table, in a folder named as the report."""

MODAL_HELP = """\
usage: ramet modal [check | study] [RECIPE | FILE.toml] [--section.key VALUE ...] [OPTION ...]
       ramet modal eval [RUN] [--section.key VALUE ...] [OPTION ...]
       ramet modal fetch RUN [--out DIR] [--checkpoints]

Runs `ramet train`, or the command named, on Modal. Runs are kept on a volume, where --out and RUN
are relative paths. The same command again resumes a run. Settings: `ramet train --help`.

  --gpu TYPE:N      By default A100-80GB:2, and one for eval. none is a container without a GPU.
  --max-hours H     The most that all the attempts may take together; by default 24.
  --secret NAME     A Modal secret, whose keys become environment variables. Repeat it for more.
  --pip PACKAGE     One more package for the image. Repeat it for more.
  --file PATH       One more file or folder to upload, such as one that your reward reads.
  --detach          Return once it has started.
  --dry-run         Print the plan and the settings, and send nothing. It needs no account."""
