"""What the bundle's YAML files call: the runner, and the jobs that gather what each workflow's nodes need."""
