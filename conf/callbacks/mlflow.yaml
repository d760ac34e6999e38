mlflow: {}
