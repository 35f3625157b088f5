"""The schedules as subclasses of upstream's, over plain `PipelineStage`s and without `parallelize`."""
