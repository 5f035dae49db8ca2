//! A renderer for `Learner` that shows nothing. Burn's would print among the figures.

use burn::train::logger::{EvaluationProgressLogger, TrainingProgressLogger};
use burn::train::metric::MetricDefinition;
use burn::train::renderer::{
    EvaluationName, MetricState, MetricsRenderer, MetricsRendererEvaluation,
    MetricsRendererTraining,
};

pub struct Silent;

macro_rules! ignore {
    ($($name:ident { $($method:ident($($argument:ty),*))+ })+) => {$(
        impl $name for Silent {
            $(fn $method(&mut self $(, _: $argument)*) {})+
        }
    )+};
}

ignore! {
    MetricsRenderer { manual_close() register_metric(MetricDefinition) }
    MetricsRendererTraining { update_train(MetricState) update_valid(MetricState) }
    MetricsRendererEvaluation { update_test(EvaluationName, MetricState) }
    TrainingProgressLogger {
        start(usize, usize, Option<usize>, Option<&str>) update_epoch(usize) start_split(&str, usize) update_split(usize)
        end_split() end() log_event_training(String)
    }
    EvaluationProgressLogger {
        start_global_progress(usize) start_test(&str, usize) update_test_progress(usize)
        end_test() end_global_progress() log_event_evaluation(String)
    }
}
