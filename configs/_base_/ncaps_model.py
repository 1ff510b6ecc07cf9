model = dict(type="ImageClassifier", network=dict(type="NCaps"), loss=dict(type="SpreadLoss"))
custom_hooks = [dict(type="SpreadMarginHook", start=0.2, end=0.9)]
