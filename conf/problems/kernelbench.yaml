name: kernelbench
