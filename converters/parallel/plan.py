def plan_call(*a):
    raise NotImplementedError
