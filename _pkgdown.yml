template:
  bootstrap: 5

reference:
  - title: Train, evaluate and predict
    contents: [fit_distributed, evaluate_distributed, load_checkpoint, checkpoints, checkpoint_format, fleet_control]
  - title: Many fits
    contents: [fit_together, predict.kerasfleet_fits, with_fleet, fleet_map, find_learning_rate]
  - title: Other machines
    contents: [launcher_ssh]
  - title: tidymodels
    contents: [kerasfleet_bag, kerasfleet_mlp, fleet_daemons]
  - title: Sources of batches
    contents: [batch_source, generator_dataset]
  - title: See what happened
    contents: [fit_report, fleet_doctor]
  - title: Clusters
    contents: [fleet_rank]

articles:
  - title: Guides
    navbar: ~
    contents: [moving-from-fit, launcher, examples, tuning, tidymodels, backends, recovery, checkpoints, performance, clusters]
