names: [fruit, tree]
